"""What is timed. Each workload takes an engine and a round's number, and returns a rate."""

from __future__ import annotations

import os
import random
import subprocess
import tempfile
import time
from typing import Any

from engines import Engine, Job, Setup, Transformers, llama_options

PROMPTS = [
    "Scientists have discovered a new kind of",
    "The best advice I ever got was",
    "On the morning of the final, the coach",
    "Shares in the company fell after",
    "Once upon a time, in a village by the sea,",
    "The main difference between the two languages is",
    "My review of this laptop: it",
    "The history of the railway begins with",
    '"I have never seen anything like it," said',
]


def seconds(engine: Engine, job: Job) -> float:
    start = time.perf_counter()
    tokens = engine.generate(job)
    elapsed = time.perf_counter() - start
    assert tokens == job.new * len(job.prompts), f"{type(engine).__name__} made {tokens} tokens"
    return elapsed


class Workloads:
    def __init__(self, setup: Setup, tokenizer: Any, text: str) -> None:
        self.setup, self.tokenizer = setup, tokenizer
        self.ids: list[int] = tokenizer(text, verbose=False).input_ids

    def passages(self, lengths: list[int], seed: int) -> list[str]:
        """Pieces of the text, no two with a common start that an engine could share."""
        starts = random.Random(seed).sample(range(len(self.ids)), len(lengths))
        twice = self.ids * 2
        return [self.tokenizer.decode(twice[at : at + length]).strip() or "A" for at, length in zip(starts, lengths)]

    def decode(self, engine: Engine, number: int, **sampling: float) -> float:
        return 128 / seconds(engine, Job([PROMPTS[number % len(PROMPTS)]], 128, number, **sampling))

    def unfiltered(self, engine: Engine, number: int) -> float:
        return self.decode(engine, number, temperature=1, top_p=1)

    def greedy(self, engine: Engine, number: int) -> float:
        return self.decode(engine, number, temperature=0, top_p=1)

    def long(self, engine: Engine, number: int) -> float:
        prompt = self.passages([850], number)
        return 127 / (seconds(engine, Job(prompt, 128, number)) - seconds(engine, Job(prompt, 1, number)))

    def prefill(self, engine: Engine, number: int) -> float:
        return 512 / seconds(engine, Job(self.passages([512], number), 1, number))

    def batch(self, engine: Engine, number: int) -> float:
        return 32 * 64 / seconds(engine, Job(self.passages([32] * 32, number), 64, number))

    def mixed(self, engine: Engine, number: int) -> float:
        chance = random.Random(number)
        lengths = [round(3 * 200 ** chance.random()) for _ in range(500)]
        return 500 * 32 / seconds(engine, Job(self.passages(lengths, number), 32, number))

    def score(self, reference: Transformers | None, lengths: list[int], number: int) -> float:
        """Ours is the whole `generate score` process; transformers is already loaded."""
        texts = [" ".join(text.split()) for text in self.passages(lengths, number)]
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".txt") as file:
            print(*texts, sep="\n", file=file, flush=True)
            start = time.perf_counter()
            if reference:
                reference.score(texts, batched=len(texts) > 100)
            else:
                subprocess.run(self.ours("score", file.name, "--each-line"), check=True, stdout=subprocess.DEVNULL)
            elapsed = time.perf_counter() - start
        return sum(map(len, self.tokenizer(texts).input_ids)) / elapsed

    def ours(self, *words: str) -> list[str]:
        options = ["--model", self.setup.model, "--threads", str(self.setup.threads), "--quiet"]
        return [self.setup.executables["generate"], *words, *options]

    def command(self, ours: bool, number: int) -> dict[str, float]:
        """The whole process: seconds to its first token and to its end, and its peak MiB."""
        common = ["--prompt", "The weather in Paris is", "-n", "128", "--top-p", "0.9", "--seed", str(number)]
        if ours:
            command = self.ours(*common, "--temperature", "0.7", "--min-new-tokens", "128", "--no-echo")
        else:
            command = [f"{self.setup.work}/llama/bin/llama-completion", *llama_options(self.setup, "f16"), *common]
            command += ["--temp", "0.7", "--no-display-prompt", "--no-warmup", "--no-conversation", "--fit", "off"]
        # A child of this large process would inherit its peak, so a small one stands between.
        with tempfile.NamedTemporaryFile("r") as peak:
            timed = ["/usr/bin/time", "-f", "%M", "-o", peak.name, *map(str, command)]
            start = time.perf_counter()
            with subprocess.Popen(timed, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
                assert process.stdout
                os.read(process.stdout.fileno(), 1)
                first = time.perf_counter() - start
                process.stdout.read()
            whole = time.perf_counter() - start
            assert process.returncode == 0, f"{command[0]} failed"
            return {"first token, s": first, "whole command, s": whole, "peak MiB": int(peak.read()) / 1024}
