"""Times this project beside its peers, in turn, and prints the tables. Run it with benches/compare.sh."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import report
import torch
from engines import CTranslate2, Engine, Job, LlamaCpp, OpenVino, Ours, Setup, Transformers, our_server
from workloads import Workloads

ROOT = Path(__file__).resolve().parents[2]
SINGLE = ["decode", "unfiltered", "greedy", "long", "prefill"]
MANY = ["batch", "mixed"]
SCORING = {"score": [1020] * 4, "sentences": [8 + number % 17 for number in range(1000)]}

# The slow workloads get fewer rounds, and the side ones only the engines that can win them.
MOST_ROUNDS = {"batch": 3, "score": 3, "mixed": 1, "sentences": 1}
RIVALS = dict.fromkeys(["unfiltered", "greedy", "long"], "next-token( --draft off)?|llama.cpp F16|OpenVINO fp16")
RIVALS["mixed"] = "next-token|OpenVINO fp16|CTranslate2 f32"


def contenders(setup: Setup, many: bool) -> dict[str, list[Callable[[], Engine]]]:
    """Each engine's ways of running. Its figure for a workload is that of its best way."""

    def llama(weights: str) -> list[Callable[[], Engine]]:
        return [partial(LlamaCpp, setup, weights, 32 if many else 1, flash) for flash in ("on", "off")]

    def openvino(weights: str, f32_arithmetic: bool) -> list[Callable[[], Engine]]:
        return [partial(OpenVino, setup, weights, f32_arithmetic, paged) for paged in [True, False][: 2 - many]]

    return {
        report.OURS: [partial(Ours, setup, "16")],
        "next-token --draft off": [partial(Ours, setup, "16", "off")],
        "next-token --precision 8": [partial(Ours, setup, "8")],
        **({"next-token serve": [partial(our_server, setup)]} if many else {}),
        "llama.cpp F16": llama("f16"),
        "OpenVINO fp16": openvino("fp16", True),
        "CTranslate2 f32": [partial(CTranslate2, setup, "float32")],
        "transformers f32": [partial(Transformers, setup)],
        **({} if many else {"candle loop f32": [partial(Ours, setup, "candle")]}),
        "llama.cpp Q8_0, F16 head": llama("q8_0-f16-head"),
        "llama.cpp Q8_0": llama("q8_0"),
        "OpenVINO fp16, default arithmetic": openvino("fp16", False),
        "OpenVINO int8": openvino("int8", False),
        "CTranslate2 int8": [partial(CTranslate2, setup, "int8")],
    }


def build() -> dict[str, str]:
    command = [
        "cargo",
        "build",
        "--release",
        "--bins",
        "--bench",
        "worker",
        "--bench",
        "limits",
        "--message-format",
        "json",
    ]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return {message["target"]["name"]: message["executable"] for message in messages if message.get("executable")}


def in_turn(runs: Sequence[tuple[str, Callable[[int], float]]], rounds: int) -> dict[str, float]:
    """Every round goes through all engines, so that a change in the machine's speed hits all."""
    rates = defaultdict(list)
    for number in range(rounds):
        for way, (_, run) in enumerate(runs):
            time.sleep(0.25)  # for the last engine's threads to stop spinning
            rates[way].append(run(number))
    best: dict[str, float] = {}
    for way, (name, _) in enumerate(runs):
        best[name] = max(best.get(name, 0), median(rates[way]))
    return best


def distance(expected: torch.Tensor, engine: Engine, ids: list[int]) -> tuple[float, float] | None:
    logits = engine.logits(ids)
    if logits is None:
        return None
    actual = torch.tensor(logits).double().log_softmax(-1)
    same_top = (expected.argmax(-1) == actual.argmax(-1)).double().mean()
    return float((expected.exp() * (expected - actual)).sum(-1).mean()), float(same_top)


def main() -> None:
    names = [*SINGLE, *MANY, *SCORING, "command"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--engines", default=".*", help="a regular expression for the whole names of those to time")
    parser.add_argument("--text", type=Path, default=ROOT / "tests/fixtures/prose.txt", help="cut prompts from this")
    parser.add_argument("--chart", type=Path, help="where to draw the chart; by default, in the work folder")
    options = parser.parse_args()

    with contextlib.ExitStack() as cleanup:
        setup = Setup(options.model, options.threads, options.work.resolve(), build(), cleanup)
        reference = Transformers(setup)
        workloads = Workloads(setup, reference.tokenizer, options.text.read_text(encoding="utf-8"))
        limits = json.loads(subprocess.check_output([setup.executables["limits"], str(setup.threads)]))
        results = report.Results(setup, reference.model.config, limits)
        ids = workloads.ids[:1024]
        expected = torch.tensor(reference.logits(ids)).double().log_softmax(-1)

        for many, group in enumerate((SINGLE, MANY)):
            chosen = [name for name in group if name in options.workloads]
            ways = contenders(setup, bool(many)).items() if chosen else []
            wanted = [(name, makers) for name, makers in ways if re.fullmatch(options.engines, name)]
            engines = [(name, make()) for name, makers in wanted for make in makers]
            for name, engine in engines:
                engine.generate(Job(workloads.passages([32] * (1 + 7 * many), -1), 8, 0))  # to warm up
                if name not in results.distances:
                    results.distances[name] = distance(expected, engine, ids)
            for workload in chosen:
                print(f"timing {workload}", file=sys.stderr)
                rivals = [(name, engine) for name, engine in engines if re.fullmatch(RIVALS.get(workload, ".*"), name)]
                runs = [(name, partial(getattr(workloads, workload), engine)) for name, engine in rivals]
                results.rates[workload] = in_turn(runs, min(options.rounds, MOST_ROUNDS.get(workload, options.rounds)))
            del engines
            cleanup.close()

        for workload in filter(options.workloads.__contains__, SCORING):
            scorers = [(report.OURS, None), ("transformers f32", reference)]
            runs = [(name, partial(workloads.score, scorer, SCORING[workload])) for name, scorer in scorers]
            results.rates[workload] = in_turn(runs, min(options.rounds, MOST_ROUNDS[workload]))
        if "command" in options.workloads:
            rounds = [
                [workloads.command(ours, number) for ours in (True, False)] for number in range(2 * options.rounds + 2)
            ]
            for figure in rounds[0][0]:
                results.command[figure] = list(np.median([[run[figure] for run in pair] for pair in rounds[1:]], 0))

    print(results.markdown())
    if "decode" in results.rates:
        results.draw(options.chart or setup.work / "speed.svg")


if __name__ == "__main__":
    main()
