"""Runs a comparison: its input, the check, and the rounds."""

import math
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from peers import inputs
from peers.comparison import Comparison, Side
from peers.environments import python_of
from peers.job import Figures, Job
from peers.worker import ENVIRONMENT, Worker, find

_ROWS_CHECKED = 4
_TOLERANCES = {"loss": 1e-4, "gradient_norm": 1e-3}
_UNPACKAGED = ("plain", "original")


@dataclass
class Result:
    comparison: Comparison
    rows: int
    checks: dict[str, Figures] = field(default_factory=dict)
    rounds: dict[str, list[Figures]] = field(default_factory=dict)


class Runner:
    def __init__(self, data: Path, work: Path, environments: Path, quick: bool, scale: int) -> None:
        self._data, self._work, self._environments = data, work, environments
        self._quick, self._scale = quick, scale
        self._workers: dict[str, Worker] = {}

    def compare(self, comparison: Comparison, rounds: int) -> Result:
        result = Result(comparison, self._count(comparison))
        if comparison.kind == "training":
            for side in comparison.sides:
                result.checks[side.name] = self._measure(comparison, side, check=True)
                _require_the_same(comparison, side, result.checks)
        for number in range(rounds):
            for side in comparison.sides[:: -1 if number % 2 else 1]:  # so that no side always goes first
                result.rounds.setdefault(side.name, []).append(self._measure(comparison, side))
        return result

    def run_here(self, comparison: Comparison, side: Side) -> Figures:
        """One measurement; in this very process if the side needs no environment of its own."""
        if python_of(side.library, self._environments) != Path(sys.executable):
            return self._measure(comparison, side)
        os.environ.update(ENVIRONMENT)
        with self._job(comparison) as job:
            return find(side.function)(job, **side.options)

    def versions(self) -> dict[str, dict[str, str]]:
        """For each library that has run."""
        wanted = {
            name: [name, "torch", "transformers", "datasets"] for name in self._workers if name not in _UNPACKAGED
        }
        return {library: self._workers[library].call("worker.versions", names) for library, names in wanted.items()}

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def _measure(self, comparison: Comparison, side: Side, check: bool = False) -> Figures:
        with self._job(comparison, check) as job:
            figures = self._worker(side.library).call(side.function, job, **side.options)
        shown = ", ".join(f"{key} {value:.5g}" for key, value in figures.items())
        print(f"{comparison.name}, {side.name}: {shown}", file=sys.stderr)
        return figures

    def _count(self, comparison: Comparison) -> int:
        return comparison.counts[self._quick] * self._scale

    def _worker(self, library: str) -> Worker:
        if library not in self._workers:
            self._workers[library] = Worker(python_of(library, self._environments), self._work / f"{library}.log")
        return self._workers[library]

    @contextmanager
    def _job(self, comparison: Comparison, check: bool = False) -> Iterator[Job]:
        shared = self._work / comparison.name / ("check" if check else "timing")
        count = _ROWS_CHECKED if check else self._count(comparison)
        if not shared.exists():
            shared.mkdir(parents=True)
            inputs.write(comparison.rows(self._data, count), shared / "source", comparison.files)
        with tempfile.TemporaryDirectory(dir=self._work) as scratch:
            yield Job(
                source=next(shared.glob("source*")),
                model=comparison.model or self._small_bert(),
                batch_size=min(comparison.batch_size, count),
                length=comparison.length,
                shared=shared,
                scratch=Path(scratch),
                seconds=0.3 if self._quick else 3.0,
                check=check,
            )

    def _small_bert(self) -> str:
        if not (folder := self._work / "small-bert").exists():
            self._worker("ldata").call("sides.small_bert.save", str(folder))
        return str(folder)


def _require_the_same(comparison: Comparison, side: Side, checks: dict[str, Figures]) -> None:
    for key, tolerance in _TOLERANCES.items():
        ours, theirs = checks[comparison.sides[0].name][key], checks[side.name][key]
        if not math.isclose(ours, theirs, rel_tol=tolerance):
            sys.exit(
                f"{comparison.name}: on the same rows, the {key} is {ours:.6g} for ldata and {theirs:.6g} for "
                f"{side.name}. They do not do the same work, so their times cannot be compared."
            )
