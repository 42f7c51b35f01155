"""All that `ldata.preview` shows, as JSON values."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ldata.common.errors import UserError, recorded_warnings, warn
from ldata.common.hooks import hooks_of
from ldata.common.ragged import Array
from ldata.common.split_names import SPLITS
from ldata.datamodule.base import DataModule, pipeline_of
from ldata.datamodule.views import RowView, TextView, is_label
from ldata.runner.report.tokens import decode
from ldata.sampling.rows import Rows
from ldata.store.input_format import input_format_of
from ldata.store.store import KEY

_MOST_STEPS, _MOST_TEXTS = 200, 40_000  # in the sample
_BATCHES_SHOWN, _ROWS_SHOWN = 6, 3
_PERCENTILES, _BINS, _LARGEST_MATRIX = (5, 50, 90, 99), 40, 512
_TOO_MANY = {"cut": 0.5, "dropped": 0.2, "repeated": 0.3, "left out": 0.75}


@dataclass(frozen=True)
class _Seen:
    step: int
    rows: Rows
    views: list[RowView]
    tasks: list[str]  # of each row


def build_preview(data: DataModule, *, split: str = "train", step: int | None = None, rows: int | None = None) -> dict:
    """A text's `visible` is an array. `step` counts over all epochs, and `rows` is the most to show of a batch."""
    with recorded_warnings() as warnings:
        report = data.report()
        if not data.steps_per_epoch(split):
            raise UserError(f"split={split} has no rows. Hold some out with data.split.{split}.")
        sample = list(_sample(data, split))
        shown = [step] if step is not None else _one_of_each_task(sample)
        split_rows = pipeline_of(data).prepared.splits.rows
        figures = {
            "sample": {"split": split, "batches": len(sample), "rows": sum(len(seen.rows) for seen in sample)},
            "lengths": _lengths(sample),
            "mix": _mix(sample),
            "examples": _examples(sample),
            "duplicates": {name: _duplicates(data, name) for name in SPLITS if split_rows[name]},
        }
        advice_for_examples = next(
            (view.advice_for_examples for view in _views(sample) if view.advice_for_examples), ""
        )
        _warn_about(report | figures, input_format_of(data).advice_for_dropped, advice_for_examples)
    most = rows or (_ROWS_SHOWN if step is None else None)
    batches = [_describe(data, split, _see(data, split, each), most) for each in shown]
    return report | figures | {"warnings": list(dict.fromkeys(warnings)), "batches": batches}


def _see(data: DataModule, split: str, step: int) -> _Seen:
    epoch, within = divmod(step, data.steps_per_epoch()) if split == "train" else (0, step)
    batch = data.batch_at(within, epoch=epoch, split=split)
    rows, store = pipeline_of(data).rows_at(split, epoch, within), pipeline_of(data).store
    tasks = [store.inputs[index].input.task for index in store.input_of(rows.ids).tolist()]
    return _Seen(step, rows, hooks_of(data).view_batch(batch, rows), tasks)


def _sample(data: DataModule, split: str) -> Iterator[_Seen]:
    """Batches from all over the first epoch, in an order that may be broken off anywhere."""
    steps, texts = data.steps_per_epoch(split), 0
    chosen = np.unique(np.linspace(0, steps - 1, min(steps, _MOST_STEPS)).round().astype(int))
    for step in [0, *np.random.default_rng(0).permutation(chosen[1:]).tolist()]:
        seen = _see(data, split, step)
        for text in (text for view in seen.views for text in view.texts):
            text.visible = None  # it would keep the whole batch in memory
        yield seen
        if (texts := texts + sum(len(view.texts) or 1 for view in seen.views)) > _MOST_TEXTS:
            return


def _views(sample: Sequence[_Seen]) -> Iterator[RowView]:
    return (view for seen in sample for view in seen.views)


def _one_of_each_task(sample: Sequence[_Seen]) -> list[int]:
    """Where tasks have batches of their own; else the first step."""
    firsts: dict[Any, int] = {}
    for seen in sorted(sample, key=lambda seen: seen.step):
        firsts.setdefault(seen.rows.tasks[0].name if seen.rows.tasks[0].kind else None, seen.step)
    return list(firsts.values())[:_BATCHES_SHOWN]


def _lengths(sample: Sequence[_Seen]) -> dict[str, Any]:
    by_role = defaultdict(list)
    for text in (text for seen in sample for view in seen.views for text in view.texts):
        by_role[text.role].append(text)
    return {role: _of_role(texts) for role, texts in by_role.items()}


def _of_role(texts: Sequence[TextView]) -> dict[str, Any]:
    lengths, seen = np.array([text.own_length for text in texts]), sum(len(text.ids) for text in texts)
    filler = sum(len(text.ids[text.marked[1]]) for text in texts if text.marked and text.marked[0] == "padding")
    cut = [text for text in texts if text.lost]
    width = int(np.percentile(lengths, 99.5)) // _BINS + 1  # the last bin takes all longer ones
    return {
        "texts": len(texts),
        "percentiles": {str(p): int(np.percentile(lengths, p, method="nearest")) for p in _PERCENTILES},
        "longest": int(lengths.max()),
        "cut_share": round(len(cut) / len(texts), 4) if texts[0].option else None,
        "cut_at": max((text.own_length - text.lost for text in cut), default=None),
        "option": texts[0].option,
        "padding_share": round(1 - (seen - filler) / max(sum(text.width for text in texts), 1), 4),
        "label_share": round(sum(int(is_label(text).sum()) for text in texts) / max(seen, 1), 4),
        "histogram": {"bin_width": width, "counts": np.bincount(np.minimum(lengths // width, _BINS - 1)).tolist()},
    }


def _mix(sample: Sequence[_Seen]) -> dict[str, Any]:
    rows, tokens = Counter[str](), Counter[str]()
    for seen in sample:
        sources = {task.name: task.source for task in seen.rows.tasks}
        for task, view in zip(seen.tasks, seen.views, strict=True):
            rows[sources.get(task, task)] += 1
            tokens[sources.get(task, task)] += sum(len(text.ids) for text in view.texts)
    return {
        name: {"rows": round(count / rows.total(), 4), "tokens": round(tokens[name] / max(tokens.total(), 1), 4)}
        for name, count in rows.most_common()
    }


def _examples(sample: Sequence[_Seen]) -> dict[str, Any]:
    """For each task whose queries draw in-context examples."""
    counts = defaultdict(list)
    for seen in sample:
        for task, view in zip(seen.tasks, seen.views, strict=True):
            if "examples drawn" in view.values:
                counts[task].append((view.values["examples drawn"], view.values["examples used"]))
    means = {task: (*np.mean(own, axis=0), np.mean(np.array(own)[:, 1] > 0)) for task, own in sorted(counts.items())}
    names = ("drawn", "used", "queries_with_any")
    return {task: {name: round(float(x), 3) for name, x in zip(names, own, strict=True)} for task, own in means.items()}


def _duplicates(data: DataModule, split: str) -> dict[str, Any]:
    """The rows whose split key is also an earlier row's, and the places of one such pair."""
    store, splits = pipeline_of(data).store, pipeline_of(data).prepared.splits

    def count() -> list[Any]:
        ids = np.concatenate(list(splits.rows[split].values()))
        ids = ids[store.starts_record()[ids]]
        keys: Array = store.read(KEY, ids)
        order = np.argsort(keys, kind="stable")
        repeats = np.flatnonzero(np.diff(keys[order]) == 0)
        return [len(repeats), ids[order[repeats[0] : repeats[0] + 2]].tolist() if len(repeats) else []]

    repeats, pair = splits.cache.get(["duplicates", split], count)
    share = round(repeats / sum(splits.records[split].values()), 4)
    return {"rows": repeats, "share": share, "example": list(map(store.place, pair))}


def _warn_about(preview: Mapping[str, Any], advice_for_dropped: Mapping[str, str], advice_for_examples: str) -> None:
    for role, lengths in preview["lengths"].items():
        if (lengths["cut_share"] or 0) > _TOO_MANY["cut"]:
            warn(
                f"Most {role} texts are cut ({lengths['cut_share']:.0%}), to {lengths['cut_at']:,} tokens at most, "
                f"while their median has {lengths['percentiles']['50']:,}. Raise {lengths['option']}."
            )
    for task, examples in preview["examples"].items():
        if 0 < examples["used"] < examples["drawn"] * (1 - _TOO_MANY["left out"]):
            warn(
                f"Only {examples['used'] / examples['drawn']:.0%} of the in-context examples of task {task} fit. "
                + advice_for_examples
            )
    for item in preview["inputs"]:
        dropped = {reason: count for reason, count in item["rows_dropped"].items() if reason != "blank"}
        if sum(dropped.values()) > _TOO_MANY["dropped"] * item["rows_read"]:
            reason = max(dropped, key=dropped.__getitem__)
            fix = advice_for_dropped.get(reason, "Mend them, or data.source.columns if it is at fault.")
            warn(
                f"{sum(dropped.values()):,} of the {item['rows_read']:,} rows of {item['path']} are dropped, most as "
                f"{reason}. They are listed in {preview['rejected_rows']}. {fix}"
            )
    if (repeated := preview["duplicates"].get("train", {"share": 0}))["share"] > _TOO_MANY["repeated"]:
        warn(
            f"{repeated['share']:.0%} of the training rows repeat another's query, request or text, as in "
            f"{' and '.join(repeated['example'])}. If they are copies, remove them from the file."
        )


def _describe(data: DataModule, split: str, seen: _Seen, most_rows: int | None) -> dict[str, Any]:
    def of_text(text: TextView) -> dict[str, Any]:
        entry = {"role": text.role, "note": text.note, "length": len(text.ids), "tokens_lost": text.lost}
        if text.visible:
            entry["visible_share"] = round(float((matrix := text.visible()).mean()), 4)
            entry["visible"] = matrix[:_LARGEST_MATRIX, :_LARGEST_MATRIX]
        return entry | {"tokens": decode(text, data.tokenizer)}

    store = pipeline_of(data).store
    rows = [
        store.origin_of(row)
        | {"place": store.place(row), "values": view.values, "texts": list(map(of_text, view.texts))}
        for row, view in zip(seen.rows.ids[:most_rows].tolist(), seen.views, strict=False)
    ]
    return {"split": split, "step": seen.step, "epoch": seen.rows.epoch, "size": len(seen.rows), "rows": rows}
