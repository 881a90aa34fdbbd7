#!/usr/bin/env bash
# Runs a prompt file as a Slurm job array, then merges the shards into one file in input order.
# Run it again after any failure: each shard resumes. Set sbatch's options through SBATCH_* variables.
# usage: [CPUS=8] slurm.sh PROMPTS RESULTS.jsonl SHARDS --seed N [more flags for generate batch]
set -euo pipefail
prompts=$1 results=$2 shards=$3
shift 3
[ ! -e "$results" ] || { echo "$results exists; move it first" >&2; exit 1; }
parts=$results.shards
mkdir -p "$parts"
rm -f "$parts"/*.log

# Exit status 1 may only mean that a record has an error, so completeness is checked below.
sbatch --wait --array="0-$((shards - 1))" --cpus-per-task="${CPUS:-8}" --output="$parts/%a.log" \
  /dev/stdin "$prompts" "$parts" "$shards" "$@" <<'JOB' || true
#!/usr/bin/env bash
part=$SLURM_ARRAY_TASK_ID
exec generate batch "$1" --output "$2/$part.jsonl" --shard "$part/$3" "${@:4}"
JOB

files=()
for ((part = 0; part < shards; part++)); do
  grep -q ' new tokens, ' "$parts/$part.log" || { echo "shard $part did not finish; see $parts/$part.log" >&2; exit 1; }
  files+=("$parts/$part.jsonl")
done
# Every line starts with {"index":N, and each shard is in order.
LC_ALL=C sort --merge --stable --field-separator=: --key=2,2n "${files[@]}" > "$parts/merged"
mv "$parts/merged" "$results"
! grep -h '^error' "$parts"/*.log
