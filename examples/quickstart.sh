#!/usr/bin/env bash
# Builds Luthier, starts the service, trains the example job and prints the adapter's download link and
# the dashboard's.
# The service stays up. LUTHIER_BIN names a ready binary, which skips the build; other LUTHIER_* variables apply as usual.
set -euo pipefail
examples=$(cd "$(dirname "$0")" && pwd)

luthier=${LUTHIER_BIN:-}
if [[ -z $luthier ]]; then
    target=${CARGO_TARGET_DIR:-$examples/../target}
    cargo build --release --locked --manifest-path "$examples/../Cargo.toml" --target-dir "$target"
    luthier=$(cd "$target/release" && pwd)/luthier
fi

answers() { "$luthier" jobs list --limit 1 >/dev/null 2>&1; }

if answers; then
    echo "Using the service that is already running." >&2
else
    log=$(mktemp "${TMPDIR:-/tmp}/luthier-log.XXXXXX")
    # With job control on, the service gets a process group of its own, which Ctrl-C here does not reach.
    set -m
    nohup "$luthier" serve </dev/null >"$log" 2>&1 &
    set +m
    service=$!
    echo "Starting the service. Its log is $log" >&2
    trap 'kill -0 "$service" 2>/dev/null && echo "The service is still running. To stop it: kill $service" >&2' EXIT
    until answers; do
        if ! kill -0 "$service" 2>/dev/null; then
            cat "$log" >&2
            exit 1
        fi
        sleep 0.2
    done
fi

"$luthier" submit "$examples/job.yaml" --follow
echo "Chat with the tuned model in the dashboard: $("$luthier" dashboard)" >&2
