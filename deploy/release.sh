#!/usr/bin/env bash
# Builds the release archive for this machine's kind of processor, and prints its path.
# Usage: deploy/release.sh [FOLDER]
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
target=${CARGO_TARGET_DIR:-$source/target}
folder=${1:-$target/dist}

cargo build --release --locked --manifest-path "$source/Cargo.toml" >&2
version=$("$target/release/luthier" --version)
name=${version/ /-}-$(uname -m)-linux

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
git -C "$source" archive --prefix="$name/" HEAD README.md LICENSE docs examples | tar -x -C "$staging"
cp "$target/release/luthier" "$staging/$name/"

mkdir -p "$folder"
tar -czf "$folder/$name.tar.gz" -C "$staging" --sort=name --owner=0 --group=0 --numeric-owner \
    --mtime="@$(git -C "$source" log -1 --format=%ct)" "$name"
(cd "$folder" && sha256sum "$name.tar.gz" > "$name.tar.gz.sha256")
echo "$folder/$name.tar.gz"
