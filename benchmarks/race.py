"""Timing contestants in turn, each in a process of its own.

Separate processes keep one contestant's memory settings and threads from helping or hurting
another, and give each a true peak memory. Taking turns spreads the machine's noise over all.
"""

import json
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Contestant:
    """One implementation to time, and its measurements once `race` has run."""

    name: str
    function: str  # "module:name" in this package: it sets up, and returns one round's work
    arguments: tuple
    python: str | None = sys.executable  # None if the peer's interpreter is absent
    # A child's peak includes its parent's, so it is added only where children do the work.
    has_workers: bool = False
    seconds: list[float] = field(default_factory=list)
    items: int = 0
    peak_gb: float = 0
    note: str = ""

    @property
    def rate(self) -> float:
        """Items a second in the median round."""
        return self.items / statistics.median(self.seconds)


def race(
    title: str, unit: str, contestants: list[Contestant], rounds: int, warm_up: bool = True
) -> None:
    """Print a table of median rates. Ratios are to the first contestant."""
    print(f"{title} ...", file=sys.stderr)
    running = [(c, process) for c in contestants if (process := _start(c))]
    for round_number in range(-1 if warm_up else 0, rounds):
        for contestant, process in running:
            print(file=process.stdin, flush=True)
            result = json.loads(process.stdout.readline())
            contestant.items, contestant.note = result["items"], result["note"]
            own, children = result["peaks"]
            contestant.peak_gb = own + children if contestant.has_workers else own
            if round_number >= 0:
                contestant.seconds.append(result["seconds"])
    for _, process in running:
        process.communicate()

    print(f"\n### {title}\n\n| | {unit} a second | Ratio | Peak GB | |\n{'| --- ' * 5}|")
    for c in contestants:
        if c.seconds:
            ratio = f"{c.rate / contestants[0].rate:.2f}" if contestants[0].seconds else ""
            print(f"| {c.name} | {c.rate:.1f} | {ratio} | {c.peak_gb:.1f} | {c.note} |", flush=True)
        else:
            print(f"| {c.name} | not run | | | {c.note} |", flush=True)


def _start(contestant: Contestant) -> subprocess.Popen | None:
    if contestant.python is None:
        contestant.note = "not installed"
        return None
    arguments = [contestant.function, *map(str, contestant.arguments)]
    process = subprocess.Popen(
        [contestant.python, "-m", "benchmarks.worker", *arguments],
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    if (answer := process.stdout.readline().strip()) != "ready":
        contestant.note = answer or "failed to start"
        process.communicate()
        return None
    return process
