#!/usr/bin/env bash
# Fuzzes the parsers side by side with libFuzzer. Findings go to fuzz/artifacts.
# usage: fuzz/run.sh [SECONDS [TARGET...]]
set -euo pipefail
cd "$(dirname "$0")"
seconds=${1:-600}
targets=("${@:2}")
[ ${#targets[@]} -gt 0 ] || targets=(pickle model_files prompt_files results settings)

cp ../Cargo.lock .
RUSTC_WRAPPER=$PWD/instrument.sh cargo build --release

seed() { # TARGET FIRST_BYTE, with the content on stdin
  mkdir -p "corpus/$1" artifacts
  { printf "\\$2"; cat; } > "corpus/$1/seed-$2"
}
models=../tests/fixtures/checkpoints
seed pickle 0 < $models/pickle-zip/pytorch_model.bin
seed pickle 1 < $models/pickle-plain/pytorch_model.bin
choice=0
for file in plain/{model.safetensors,{,generation_,tokenizer_}config.json} shards/*.index.json \
  vocab-and-merges/{merges.txt,vocab.json} added-tokens-file/added_tokens.json; do
  cat $models/$file | seed model_files $((choice++))
done
printf '\xff\xfea\0\r\0\n\0' | seed prompt_files 0
printf '[{"id": 1, "prompt": "a"},\n"b"]' | seed prompt_files 1
printf 'Title\r\nid;prompt;x\r\n1;"a ""b""\nc";2\r\n' | seed prompt_files 2
printf 'id\ttext\n1\ta\n' | seed prompt_files 3
seed results 0 < ../tests/fixtures/format-1/out.jsonl
printf '"index","id","sample"\n0,"a",0,"the","x\n""y","eos",1,1,"","","","","","",""\n' | seed results 1
seed results 2 < ../tests/fixtures/format-1/out.jsonl.state
python3 -c 'import json,sys; print(json.dumps(json.load(sys.stdin)["settings"]))' < ../tests/fixtures/format-1/out.jsonl.state | seed settings 0
echo '{"regex": "a[b-d]+/", "num_beams": 2, "ban": "the", "logit_bias": {"5": -1}}' | seed settings 1
echo '{"json_schema": {"type": "array", "items": {"enum": [1, "a"]}}, "token_healing": "last"}' | seed settings 2
echo '{"choice": ["a", "b"], "dry_multiplier": 1, "typical_p": 0.5, "logprobs": 2}' | seed settings 3

running=()
for target in "${targets[@]}"; do
  "target/release/$target" "corpus/$target" -max_total_time="$seconds" -timeout=20 -malloc_limit_mb=256 \
    -artifact_prefix="artifacts/$target-" > "artifacts/$target.log" 2>&1 &
  running+=($!)
done
failed=0
for process in "${running[@]}"; do wait "$process" || failed=1; done
tail -n 2 artifacts/*.log
exit $failed
