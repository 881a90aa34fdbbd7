"""The comparison's tables and chart."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from engines import Setup

OURS = "next-token"
FAITHFUL_KL = 1e-4


def table(rows: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(rows[0]) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])


@dataclass
class Results:
    setup: Setup
    config: Any
    limits: dict[str, Any]
    distances: dict[str, tuple[float, float] | None] = field(default_factory=dict)
    rates: dict[str, dict[str, float]] = field(default_factory=dict)
    command: dict[str, list[float]] = field(default_factory=dict)

    def is_faithful(self, name: str) -> bool:
        distance = self.distances.get(name)
        return distance is None or distance[0] <= FAITHFUL_KL

    def machine(self) -> str:
        cpu = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        name = f"{cpu.get('model name', 'unknown CPU')} (family {cpu.get('cpu family', 'unknown')})"
        return f"{self.setup.model} on {name}, {self.limits['instruction_set']}, {self.setup.threads} threads"

    def markdown(self) -> str:
        rows = [["tokens a second", "mean KL", "same top token", *self.rates]]
        for name in dict.fromkeys(name for rates in self.rates.values() for name in rates):
            distance = self.distances.get(name)
            figures = (
                [f"{distance[0]:.0e}".replace("e-0", "e-").replace("e+00", ""), f"{distance[1]:.1%}"]
                if distance
                else ["", ""]
            )
            figures += [f"{rates[name]:.0f}" if name in rates else "" for rates in self.rates.values()]
            rows.append([name if self.is_faithful(name) else f"{name} (not faithful)", *figures])
        rows.append(["**lead over the fastest faithful peer**", "", "", *map(self.lead, self.rates.values())])
        parts = [self.machine(), table(rows), self.shares()]
        if self.command:
            rows = [[name, f"{a:.3g}", f"{b:.3g}", f"{b / a:.2f}x"] for name, (a, b) in self.command.items()]
            parts.append(table([["process", OURS, "llama.cpp F16", "ratio"], *rows]))
        return "\n\n".join(parts)

    def lead(self, rates: dict[str, float]) -> str:
        peers = [rate for name, rate in rates.items() if not name.startswith(OURS) and self.is_faithful(name)]
        return f"**{rates[OURS] / max(peers):.2f}x**" if peers and OURS in rates else ""

    def shares(self) -> str:
        """Each of our rates over what the machine allows one plain pass for each token."""
        bandwidth, multiplies = self.limits["bytes_per_second"], self.limits["multiplies_per_second"]
        blocks, head = 12 * self.config.n_layer * self.config.n_embd**2, self.config.vocab_size * self.config.n_embd
        work = {"prefill": blocks, "batch": 1.5 * blocks + head, "score": blocks + head, "sentences": blocks + head}

        def share(name: str, workload: str) -> str:
            rate = self.rates[workload].get(name)
            if rate is None or workload == "mixed":
                return ""
            if workload in work:
                return f"{rate * work[workload] / multiplies:.0%}"
            return f"{rate * (blocks + head) * (1 if name.endswith('8') else 2) / bandwidth:.0%}"

        names = dict.fromkeys(name for rates in self.rates.values() for name in rates if name.startswith(OURS))
        heading = f"share of {bandwidth / 1e9:.0f} GB/s or {multiplies / 1e9:.0f} G multiplies/s"
        rows = [[name, *(share(name, workload) for workload in self.rates)] for name in names]
        return table([[heading, *self.rates], *rows])

    def draw(self, path: Path) -> None:
        shown = [workload for workload in ("decode", "prefill", "batch") if workload in self.rates]
        names = sorted(self.rates["decode"], key=lambda name: (self.is_faithful(name), self.rates["decode"][name]))
        plt.rcParams["svg.fonttype"] = "none"
        figure, axes = plt.subplots(1, len(shown), figsize=(11, 4.4), sharey=True, squeeze=False, layout="constrained")
        colours = ["#2563eb" if name.startswith(OURS) else "#64748b" for name in names]
        for plot, workload in zip(axes[0], shown):
            rates = [self.rates[workload].get(name, 0) for name in names]
            bars = plot.barh(names, rates, color=colours)
            for bar, name in zip(bars, names):
                bar.set_alpha(1 if self.is_faithful(name) else 0.3)
            plot.bar_label(bars, [f"{rate:.0f}" if rate else "" for rate in rates], padding=3)
            plot.set(title=workload, xticks=[], xlim=(0, 1.15 * max(rates)))
            plot.spines[["top", "right", "bottom"]].set_visible(False)
        figure.supxlabel(f"Tokens a second. Pale bars are not faithful to f32.\n{self.machine()}", fontsize=9)
        figure.savefig(path, metadata={"Date": None})
