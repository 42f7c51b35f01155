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
from peers.comparison import SMALL_MODELS, Comparison, Side
from peers.environments import python_of
from peers.job import Figures, Job
from peers.worker import ENVIRONMENT, NO_GPU, Failure, Worker, find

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
                ours, theirs = result.checks[comparison.sides[0].name], result.checks[side.name]
                if problem := disagreement(ours, theirs, side.name):
                    raise Failure(f"{comparison.name}: {problem}")
        for number in range(rounds):
            for side in comparison.sides[:: -1 if number % 2 else 1]:  # so that no side always goes first
                result.rounds.setdefault(side.name, []).append(self._measure(comparison, side))
        return result

    def run_here(self, comparison: Comparison, side: Side) -> Figures:
        """One measurement; in this very process if the side needs no environment of its own."""
        if python_of(side.library, self._environments) != Path(sys.executable):
            return self._measure(comparison, side)
        os.environ.update(ENVIRONMENT | NO_GPU)
        with self._job(comparison) as job:
            return find(side.function)(job, **side.options)

    def versions(self) -> dict[str, dict[str, str]]:
        """For each library that has run."""
        wanted = {
            name: [name, "torch", "transformers", "datasets"] for name in self._workers if name not in _UNPACKAGED
        }
        return {
            library: self._workers[library].call("peers.worker.versions", names) for library, names in wanted.items()
        }

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def _measure(self, comparison: Comparison, side: Side, check: bool = False) -> Figures:
        with self._job(comparison, check) as job:
            figures = self._worker(side.library).call(side.function, job, **side.options)
        shown = ", ".join(f"{key} {value:.5g}" for key, value in figures.items() if not isinstance(value, list))
        print(f"{comparison.name}, {side.name}: {shown}", file=sys.stderr)
        return figures

    def _count(self, comparison: Comparison) -> int:
        return comparison.counts[self._quick] * self._scale

    def _worker(self, library: str) -> Worker:
        if library not in self._workers:
            self._workers[library] = Worker(
                self._work / f"{library}.log", NO_GPU, python_of(library, self._environments)
            )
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
                model=self._model(comparison.model),
                batch_size=min(comparison.batch_size, count),
                length=comparison.length,
                shared=shared,
                scratch=Path(scratch),
                seconds=0.3 if self._quick else 3.0,
                check=check,
            )

    def _model(self, name: str) -> str:
        if name not in SMALL_MODELS:
            return name
        if not (folder := self._work / name).exists():
            self._worker("ldata").call("peers.sides.small_models.save", folder)
        return str(folder)


def disagreement(ours: Figures, theirs: Figures, peer: str) -> str | None:
    """Says how two sides' results for one step on the same rows differ, if they do."""
    for key, tolerance in _TOLERANCES.items():
        if not math.isclose(ours[key], theirs[key], rel_tol=tolerance):
            return (
                f"On the same rows, the {key} is {ours[key]:.6g} for ldata and {theirs[key]:.6g} for {peer}. They do "
                "not do the same work, so their times cannot be compared."
            )
    return None
