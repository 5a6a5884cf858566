#!/usr/bin/env bash
# Brings static/ up to date. Usage: build.sh [run|test]; test also installs the linter and the type checker.
set -euo pipefail
cd "$(dirname "$0")"
purpose=${1:-run}

digest() { find "$@" -type f ! -name schema.d.ts -print0 | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum; }
is_current() { [[ $(cat "$1" 2>/dev/null) == "$2" ]]; }

install_packages() {
    local omit=(--omit=dev)
    is_current "node_modules/.for-$purpose" "$(digest package-lock.json)" && return
    [[ $purpose == run ]] || omit=(--include=dev)
    echo "setup: installing the dashboard's packages" >&2
    npm ci "${omit[@]}" --ignore-scripts --no-audit --no-fund --loglevel=error >/dev/null
    digest package-lock.json | tee "node_modules/.for-$purpose" >node_modules/.for-run
}

sources=$(digest build.js package-lock.json tsconfig.json src)
[[ $purpose == run ]] || install_packages
if ! is_current static/.built-from "$sources"; then
    install_packages
    node build.js
    echo "$sources" >static/.built-from
fi
