"""Times every command and setting through the real binary, small and large, to find slow corners.

python3 benches/wide.py [BINARY] [SECTION...]    sections: settings batches lengths models records server busy
"""

from __future__ import annotations

import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
BINARY = sys.argv[1] if len(sys.argv) > 1 else str(ROOT / "target/release/generate")
PROSE = (ROOT / "tests/fixtures/prose.txt").read_text(encoding="utf-8")
TINY = ["--model", str(ROOT / "tests/fixtures/checkpoints/plain")]
USUAL = "--temperature 0.7 --top-p 0.9"
SCHEMA = '{"type":"array","items":{"type":"string","maxLength":20},"minItems":300}'
SETTINGS = {
    "greedy": "--temperature 0",
    "no filter": "",
    "no filter at temperature 3": "--temperature 3",
    "top-k 40": "--top-k 40",
    "top-k 40,000": "--top-k 40000",
    "top-p 0.999 at temperature 2": "--temperature 2 --top-p 0.999",
    "min-p 0.00001": "--min-p 0.00001",
    "typical 0.9": "--typical-p 0.9",
    "epsilon 0.0003": "--epsilon-cutoff 0.0003",
    "eta 0.0003": "--eta-cutoff 0.0003",
    "three penalties": "--repetition-penalty 1.2 --presence-penalty 0.5 --frequency-penalty 0.5",
    "DRY and no-repeat n-gram": "--dry-multiplier 0.8 --no-repeat-ngram-size 3",
    "1,000 stop strings": " ".join(f"--stop=e{number}q" for number in range(1000)),
    "1,000 bans and biases": " ".join(f"--ban=q{number} --logit-bias={number}=-0.1" for number in range(1000)),
    "20 log-probabilities": "--logprobs 20",
    "regular expression": "--regex [a-z,\\s]{3000,}",
    "JSON schema": f"--json-schema {SCHEMA}",
    "4 beams": "--num-beams 4",
}


def run(*arguments: str) -> tuple[float, float, str]:
    """The process's seconds, peak MiB and stderr."""
    start = time.perf_counter()
    command = ["/usr/bin/time", "-f", "%M", BINARY, *arguments]
    log = subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True).stderr
    return time.perf_counter() - start, int(log.split()[-1]) / 1024, log


def speed(flags: str, tokens: int, prompt: str = "Last winter the old bridge") -> float:
    lengths = ["-n", str(tokens), "--min-new-tokens", str(tokens)]
    return float(re.findall(r"([\d.]+) tokens/s", run("--prompt", prompt, *lengths, *flags.split())[2])[0])


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row("---", *["---:"] * (len(cells) - 1))


def settings() -> None:
    heading("64 tokens, `--draft off`", f"time beside `{USUAL}`")
    for name, flags in SETTINGS.items():
        # The machine's speed drifts, so each run lies between two of the usual settings.
        rates = [speed(f"{flags if turn % 2 else USUAL} --draft off", 64) for turn in range(15)]
        ratios = [(rates[turn - 1] + rates[turn + 1]) / 2 / rates[turn] for turn in range(1, 15, 2)]
        row(name, f"{median(ratios):.2f}")


def batches() -> None:
    heading("24 prompts, 48 new tokens each", "tokens/s")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        words = PROSE.split()
        print(*(" ".join(words[at : at + 6]) for at in range(0, 24 * 30, 30)), sep="\n", file=file, flush=True)
        flags = f"{USUAL} -n 48 --min-new-tokens 48 --seed 1".split()
        for size in (1, 2, 4, 8, 24):
            row(f"`--batch-size {size}`", f"{24 * 48 / run('batch', file.name, f'--batch-size={size}', *flags)[0]:.0f}")


def lengths() -> None:
    heading("whole process", "seconds", "peak MiB")
    for prompt, name in [("", "an empty prompt"), (PROSE[:4300], "a prompt of about 1,000 tokens")]:
        for tokens in (1, 1024, 10240)[: 3 - bool(prompt)]:
            seconds, peak, _ = run("--prompt", prompt, "-n", str(tokens), "--min-new-tokens", str(tokens), "--seed=1")
            row(f"`-n {tokens}` after {name}", f"{seconds:.2f}", f"{peak:.0f}")
    others = {
        "`explain`, one step": ["explain", "--prompt", "Last winter"],
        "`score`, one sentence": ["score", "--text", "Last winter the old bridge fell.", "--by", "word"],
        "`score`, 1,105 tokens by word": ["score", "--text", PROSE, "--by", "word"],
        "100 samples of 32 tokens after about 1,000": ["--prompt", PROSE[:4000], "-n", "32", "--num-samples", "100"],
    }
    for name, arguments in others.items():
        seconds, peak, _ = run(*arguments)
        row(name, f"{seconds:.2f}", f"{peak:.0f}")


def models() -> None:
    heading("`generate bench`, tokens/s", "decode", "without drafts", "prefill", "load, ms", "peak MiB")
    for model, bits in [
        ("distilgpt2", 16),
        ("gpt2", 16),
        ("gpt2", 8),
        ("gpt2", 32),
        ("gpt2-medium", 16),
        ("gpt2-large", 16),
    ]:
        options = [f"--model={model}", f"--precision={bits}"]
        run("--prompt=", "-n", "0", *options)
        report = json.loads(subprocess.check_output([BINARY, "bench", "--rounds=3", "--format=json", *options]))
        rates = [
            report[f"{name}_tokens_per_second"]["median"] for name in ("decode", "decode_without_drafts", "prefill")
        ]
        row(f"{model}, precision {bits}", *map(round, [*rates, report["load_ms"], report["peak_memory_mib"]]))


def records() -> None:
    heading("records, on a tiny model", "`batch`, s", "peak MiB", "`score`, s", "peak MiB")
    for count in (1, 10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "in.csv").write_text("id,prompt\n" + "".join(f"{n},the town {n}\n" for n in range(count)))
            batch = run("batch", f"{folder}/in.csv", "--output", f"{folder}/out.jsonl", "-n", "8", *TINY)
            score = run("score", f"{folder}/in.csv", *TINY)
            row(f"{count:,}", *(f"{figure:.2f}" for figure in (*batch[:2], *score[:2])))


def server() -> None:
    heading("requests to a tiny model, a third of them dropped", "resident MiB")
    with subprocess.Popen([BINARY, "serve", "--port=0", *TINY], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        url = process.stderr.readline().split()[-1]

        def request(number: int) -> None:
            chance = random.Random(number)
            body = json.dumps(
                {"prompt": f"the {number}", "max_tokens": chance.randrange(200), "stream": number % 2 == 0}
            )
            if chance.random() < 2 / 3:
                urllib.request.urlopen(f"{url}/v1/completions", body.encode()).read()
                return
            with socket.create_connection(("127.0.0.1", int(url.split(":")[-1]))) as client:
                head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
                client.sendall((head + body).encode())
                time.sleep(chance.random() * 0.003)

        try:
            with ThreadPoolExecutor(16) as clients:
                for done in range(10_000, 50_001, 10_000):
                    list(clients.map(request, range(done - 10_000, done)))
                    resident = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
                    row(f"{done:,}", f"{int(resident) / 1024:.1f}")
        finally:
            process.terminate()


def busy() -> None:
    heading("sharing two cores", "tokens/s")

    def report(name: str, threads: int) -> None:
        row(name, f"{median(speed(f'{USUAL} --seed 1 --threads {threads}', 256) for _ in range(5)):.0f}")

    for threads in (1, 2, 4, 64):
        report(f"`--threads {threads}`", threads)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            report("`--threads 2` beside a busy process", 2)
        finally:
            rival.kill()


SECTIONS: list[Callable[[], None]] = [settings, batches, lengths, models, records, server, busy]
for section in SECTIONS:
    if section.__name__ in sys.argv[2:] or len(sys.argv) < 3:
        section()
