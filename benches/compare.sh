#!/usr/bin/env bash
# Installs the peers, times them beside this project, and prints the tables of docs/performance.md.
# usage: [MODEL=hub/id] [PEERS_DIR=folder] benches/compare.sh [--help | options]
# Needs Linux, Python 3.11 or later, a C++ compiler and GNU time.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
work=${PEERS_DIR:-$here/../target/peers}
model=${MODEL:-openai-community/gpt2}
"$here/peers/setup.sh" "$work" "$model" >&2
exec "$work/venv/bin/python" "$here/peers/compare.py" "$work" "$model" "$@"
