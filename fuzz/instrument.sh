#!/usr/bin/env bash
# Wraps rustc so that only this project's crates report coverage and check for overflow.
[[ ${CARGO_PKG_NAME:-} == next-token* ]] || exec "$@"
exec "$@" --cfg fuzzing -Coverflow-checks -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares}
