#!/usr/bin/env bash
# Builds for 64-bit ARM and checks under qemu that NEON gives the bits that this machine gives.
# Needs Debian's qemu-user and g++-aarch64-linux-gnu, and Rust's aarch64-unknown-linux-gnu target.
# Arguments go to cargo.
set -euo pipefail
cd "$(dirname "$0")/.."
target=aarch64-unknown-linux-gnu
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
NEXT_TOKEN_CACHE=$(mktemp -d)
export NEXT_TOKEN_CACHE
trap 'rm -r "$NEXT_TOKEN_CACHE"' EXIT

# Optimising little else keeps the build short. gemm-f16 does not assemble for ARM without it.
cargo build --target $target "$@" --config profile.dev.debug=false \
  --config=profile.dev.package.{next-token,gemm-f16}.opt-level=3
arm=(qemu-aarch64 "${CARGO_TARGET_DIR:-target}/$target/debug/generate")
native=${GENERATE:-target/release/generate}
"${arm[@]}" bench --model tests/fixtures/checkpoints/plain --rounds 1 | grep neon

for model in tests/fixtures/checkpoints/{width-48,gelu} distilgpt2; do
  for precision in 16 8; do
    flags=(--model "$model" --precision $precision --prompt "The weather in Paris is" -n 40 --seed 1 --logprobs 2 --format json -q)
    expected=$("$native" "${flags[@]}")
    # The tiny models are packed again on ARM, so that packing is compared too.
    [ "$model" = distilgpt2 ] || rm "$NEXT_TOKEN_CACHE"/*.pack
    diff <(echo "$expected") <("${arm[@]}" "${flags[@]}")
    echo "$model at precision $precision: the same bits"
  done
done
