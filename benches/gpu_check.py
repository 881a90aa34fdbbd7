"""Checks a GPU build with no network: agreement with the CPU's f32 model, replay, and speed.

python benches/gpu_check.py target/release/generate [--model FOLDER] [--device cuda]

Needs torch and transformers. Without --model it makes a checkpoint of GPT-2's size from a seed.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import tokenizers
import torch
import transformers

PROSE = (Path(__file__).parents[1] / "tests/fixtures/prose.txt").read_text(encoding="utf-8")
MOST_KL = 1e-4


def make_checkpoint(folder: Path) -> None:
    """Random weights, with the few huge channels that make GPT-2 hard for f16."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    model.transformer.wte.weight.normal_(0, 0.1)
    model.transformer.h[2].mlp.c_proj.bias[[138, 447]] = 30.0
    large = [36, 430, 496]
    model.transformer.ln_f.weight[large] = 17.0
    model.transformer.ln_f.bias[large] = 150.0
    model.transformer.wte.weight[:, large] = torch.randn(50257, 3) * 0.004 - 0.27
    model.save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = [*letters, *(f"[{number}]" for number in range(256, 50256)), "<|endoftext|>"]
    transformers.GPT2Tokenizer(vocab={name: id for id, name in enumerate(names)}, merges=[]).save_pretrained(folder)


def mean_kl(binary: str, model: str, device: list[str], steps: int) -> float:
    """Over whole distributions along one sampled text, for as long as both builds pick the same."""

    def distributions(flags: list[str]) -> Iterator[dict[str, Any]]:
        command = [binary, "explain", "--model", model, "--prompt", PROSE[:600], "--steps", str(steps), "--rows", "0"]
        command += ["--seed", "0", "--min-new-tokens", str(steps), "--format", "json", "--quiet", *flags]
        return map(json.loads, subprocess.check_output(command).splitlines())

    divergences = []
    for expected, actual in zip(distributions(["--device", "cpu", "--precision", "32"]), distributions(device)):
        q = {token["id"]: token["probability"] for token in actual["kept"]}
        p = [(token["id"], token["probability"]) for token in expected["kept"] if token["probability"] > 1e-30]
        divergences.append(sum(share * math.log(share / q[id]) for id, share in p))
        if expected["picked"]["id"] != actual["picked"]["id"]:
            break
    print(f"compared {len(divergences)} distributions")
    return sum(divergences) / len(divergences)


@contextmanager
def server(command: list[str]) -> Iterator[Callable[[list[list[int]], int], list[list[int]]]]:
    with subprocess.Popen(
        [*command, "--port", "0", "--batch-size", "64"], stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr
        url = process.stderr.readline().split()[-1]

        def complete(prompts: list[list[int]], new: int) -> list[list[int]]:
            body = {"prompt": prompts, "max_tokens": new, "min_new_tokens": new, "temperature": 0.7, "top_p": 0.9}
            with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
                return [choice["token_ids"] for choice in json.load(reply)["choices"]]

        try:
            yield complete
        finally:
            process.terminate()


def rate(generate: Callable[[list[list[int]], int], Any], batch: int, new: int) -> float:
    """The median of three rounds after a warm-up, each with new prompts."""
    rates = []
    for _ in range(4):
        prompts, start = torch.randint(256, (batch, 16)).tolist(), time.perf_counter()
        generate(prompts, new)
        rates.append(batch * new / (time.perf_counter() - start))
    return median(rates[1:])


def with_transformers(model: Any, prompts: list[list[int]], new: int) -> Any:
    ids = torch.tensor(prompts, device=model.device)
    options: dict[str, Any] = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 0, "pad_token_id": 0}
    # On CUDA, a static cache makes transformers use torch.compile.
    options |= {"max_new_tokens": new, "min_new_tokens": new, "cache_implementation": "static"}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--model")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    device = ["--device", options.device]
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or scratch
        if not options.model:
            make_checkpoint(Path(scratch))

        kl = mean_kl(options.binary, model, device, min(options.tokens, 64))
        command = [options.binary, *device, "--model", model, "--prompt", "The", "--seed", "1", "--num-samples", "4"]
        command += ["-n", str(options.tokens), "--logprobs", "--format", "json", "--quiet"]
        replays = subprocess.check_output(command) == subprocess.check_output(command)
        print(f"mean KL from the CPU's f32 model: {kl:.1e}; the same command repeats: {replays}")

        peer: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        peer = peer.to(options.device.replace("metal", "mps"))
        with server([options.binary, "serve", *device, "--model", model]) as ours:
            for batch in (1, 8, 64):
                mine, theirs = (rate(run, batch, options.tokens) for run in (ours, partial(with_transformers, peer)))
                print(f"{batch} at once: {mine:.0f} tokens/s, transformers {theirs:.0f}, {mine / theirs:.2f}x")
    if kl > MOST_KL or not replays:
        raise SystemExit("failed")


if __name__ == "__main__":
    main()
