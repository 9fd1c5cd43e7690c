#!/usr/bin/env bash
# Installs the last commit both ways, from git and from the archive. With each, and outside the checkout, it trains
# the example through the service, downloads the adapter, asks the tuned model a question and loads the dashboard.
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
service=
trap '[[ -z $service ]] || { kill "$service" && wait "$service"; } || true; rm -rf "$work"' EXIT
# The private Postgres of a service that root starts runs as another user.
chmod 755 "$work"

tar -xzf "$("$source/deploy/release.sh" "$work")" -C "$work"
archive=$(echo "$work"/luthier-*-linux)
# From cold: in the checkout's target folder, cargo would take the binary that is there and build nothing.
cargo install --locked --git "file://$source" --root "$work/cargo" --target-dir "$work/target" luthier

cd "$work"
for luthier in "$archive/luthier" "$work/cargo/bin/luthier"; do
    export LUTHIER_DATA_DIR=$work/data-$RANDOM
    "$luthier" serve --listen 127.0.0.1:0 &
    service=$!
    until "$luthier" jobs list > /dev/null 2>&1; do kill -0 "$service"; sleep 0.2; done
    url=$(grep -o 'http://[0-9.:]*' "$LUTHIER_DATA_DIR/service.json")

    job=$("$luthier" submit "$archive/examples/job.yaml")
    "$luthier" jobs logs "$job" --follow > /dev/null
    "$luthier" jobs download "$job" --output "$LUTHIER_DATA_DIR/adapter.zip"
    "$luthier" generate "$job" "How many strings does the Quillharp have?" | grep eleven
    script=$(curl -fsS "$url/" | grep -o '/assets/[^"]*\.js' | head -n 1)
    curl -fsS -o /dev/null "$url$script"

    kill "$service"
    wait "$service"
    service=
    echo "passed: $luthier"
done
