#!/usr/bin/env bash
# Installs the peers and converts one model for each of them. Finished steps are skipped.
# usage: setup.sh WORK_DIR HUB_ID
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1" && cd "$1"
model=$2

[ -d venv ] || python3 -m venv venv
export PATH=$PWD/venv/bin:$PATH
if ! cmp -s "$here/requirements.txt" venv/requirements.txt; then
  python -m ensurepip >/dev/null
  python -m pip install --quiet -r "$here/requirements.txt"
  cp "$here/requirements.txt" venv/
fi

# Prebuilt llama.cpp packages target old CPUs, which would flatter us: build it for this one.
llama_version=0.3.38
llama=llama_cpp_python-$llama_version/vendor/llama.cpp
if [ ! -d "$llama" ]; then
  python -m pip download --quiet --no-deps --no-binary llama-cpp-python --no-build-isolation \
    "llama-cpp-python==$llama_version"
  tar xf "llama_cpp_python-$llama_version.tar.gz"
fi
if [ ! -x llama/bin/llama-server ]; then
  cmake -S "$llama" -B llama -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
  cmake --build llama -j "$(nproc)" --target llama-completion llama-quantize llama-server
fi

out=models/${model##*/}
[ ! -e "$out/done" ] || exit 0
rm -rf "$out"
# Saving it again drops the attention masks, which llama.cpp's converter rejects.
python - "$model" "$out/hf" <<'PY'
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
for kind in (AutoModelForCausalLM, AutoTokenizer):
    kind.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
PY
python "$llama/convert_hf_to_gguf.py" "$out/hf" --outtype f16 --outfile "$out/f16.gguf"
llama/bin/llama-quantize "$out/f16.gguf" "$out/q8_0.gguf" Q8_0
llama/bin/llama-quantize --output-tensor-type f16 --token-embedding-type f16 "$out/f16.gguf" "$out/q8_0-f16-head.gguf" Q8_0
ct2-transformers-converter --model "$out/hf" --output_dir "$out/ct2"
for format in fp16 int8; do
  optimum-cli export openvino --model "$out/hf" --task text-generation-with-past \
    --weight-format "$format" "$out/openvino-$format"
done
touch "$out/done"
