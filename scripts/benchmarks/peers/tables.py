"""The results as Markdown."""

import platform
import re
from collections.abc import Callable
from pathlib import Path
from statistics import median

from peers.comparison import SMALL_MODELS, Side
from peers.job import CORES
from peers.running import Result

Cells = dict[str, str]

_TEXT_COLUMNS = ("comparison", "side", "settings")


def report(results: list[Result], versions: dict[str, dict[str, str]]) -> str:
    sections = []
    for kind, (heading, cells) in _SECTIONS.items():
        if chosen := [result for result in results if result.comparison.kind == kind]:
            rows = [_row(result, side, cells) for result in chosen for side in result.comparison.sides]
            sections += [heading, table(rows), "\n".join(map(_described, chosen))]
    if trained := [result for result in results if result.comparison.kind == "training"]:
        sections += [_COLD, table([_row(each, side, _cold) for each in trained for side in each.comparison.sides])]
    rounds = len(next(iter(results[0].rounds.values())))
    packages = dict.fromkeys(f"{name} {number}" for each in versions.values() for name, number in each.items())
    footer = f"Rounds: {rounds}. {hardware()}; Python {platform.python_version()}, {', '.join(packages)}."
    return "\n\n".join([*sections, footer])


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{CORES} cores of {name[1] if name else platform.machine()}, no GPU"


def _row(result: Result, side: Side, cells: Callable[[Result, Side], Cells]) -> Cells:
    name = result.comparison.name if side is result.comparison.sides[0] else ""
    return {"comparison": name, "side": side.name.replace(":", ", ")} | cells(result, side)


def _times(result: Result, side: Side) -> Cells:
    ours, times = result.comparison.sides[0], [figures["time"] for figures in result.rounds[side.name]]
    return {
        "settings": side.settings,
        "median": _number(median(times)),
        "range": f"{_number(min(times))} to {_number(max(times))}",
        "times ldata's": "" if side is ours else _number(median(times) / _median(result, ours, "time")),
    }


def _preparation(result: Result, side: Side) -> Cells:
    disk, ours = _median(result, side, "disk_mb"), result.comparison.sides[0]
    return _times(result, side) | {
        "MB": _number(disk),
        "MB over ldata's": "" if side is ours else _number(disk / _median(result, ours, "disk_mb")),
        "MB with the text's cache": "" if side is ours else _number(_median(result, side, "cache_mb")),
    }


def _training(result: Result, side: Side) -> Cells:
    return _times(result, side) | {
        "steps": f"{_median(result, side, 'steps'):.0f}",
        "peak MB": _number(_median(result, side, "peak_mb")),
        "checked loss": f"{result.checks[side.name]['loss']:.5g}",
    }


def _cold(result: Result, side: Side) -> Cells:
    ours = result.comparison.sides[0]
    (our_preparation, our_epoch), (preparation, epoch) = (
        (_median(result, each, "prepare"), _median(result, each, "time")) for each in (ours, side)
    )
    cells = {
        "warm-up": _number(_median(result, side, "warm_up")),
        "preparation": _number(preparation),
        "with one epoch": _number(preparation + epoch),
    }
    if side is ours:
        return cells | {"times ldata's": "", "epochs to pay": ""}
    owed, saved = max(our_preparation - preparation, 0), epoch - our_epoch
    return cells | {
        "times ldata's": _number((preparation + epoch) / (our_preparation + our_epoch)),
        "epochs to pay": f"{owed / saved:.2f}" if saved > 0 else "never",
    }


def _described(result: Result) -> str:
    each = result.comparison
    batches = "" if each.kind == "preparation" else f", {min(each.batch_size, result.rows)} to a batch"
    model = SMALL_MODELS.get(each.model, each.model)
    return f"- {each.name}: {model}; {result.rows:,} rows{batches}; texts of up to {each.length:,} tokens."


def _median(result: Result, side: Side, key: str) -> float:
    return median(figures[key] for figures in result.rounds[side.name])


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def table(rows: list[Cells]) -> str:
    rule = ["---" if column in _TEXT_COLUMNS else "---:" for column in rows[0]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [rows[0], rule, *(row.values() for row in rows)])


_SECTIONS = {
    "batches": ("Batches: CPU milliseconds for one, on one thread.", _times),
    "preparation": (f"Preparation: seconds from the files to tokens on disk, with {CORES} processes.", _preparation),
    "training": (f"Training: seconds for an epoch after a step of warm-up, in fp32 on {CORES} threads.", _training),
}
_COLD = (
    "The cold cost of training, in seconds. Warm-up is the trainer's start and its first step, and counts in no other "
    "column. The last column has the epochs after which ldata's preparation has paid for itself."
)
