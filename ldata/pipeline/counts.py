"""Accounts for every row that was read."""

from collections import Counter
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from ldata.common.errors import some, warn
from ldata.common.ragged import spans
from ldata.sampling.packing import PackPlan
from ldata.sampling.plan import Plan, PoolPlan
from ldata.sampling.split_rows import SplitRows
from ldata.sampling.tasks import Task
from ldata.sources.columns import plain_name
from ldata.store.store import Store
from ldata.text.tokenizer import Tokenizer

_STRETCHES, _STRETCH_ROWS = 8, 25
_MOST_UNKNOWN = 0.1


def build_report(store: Store, division: SplitRows, plans: Mapping[str, Plan]) -> dict[str, Any]:
    dropped = _dropped(store)
    if division.over_cap:
        dropped["over_task_cap"] = sum(division.over_cap.values())

    rows = {split: sum(counts.values()) for split, counts in division.records.items()}
    plan = plans["train"]
    if isinstance(plan, PoolPlan | PackPlan):
        rows_per_epoch = plan.rows_per_epoch()
    else:
        rows_per_epoch = sum(len(plan.row_ids(0, step)) for step in range(len(plan)))
    pools = plan.pools if isinstance(plan, PoolPlan) else []
    given = _rows_in_an_epoch(plan)
    if isinstance(plan, PackPlan) and len(given) == 1 < len(division.read_by("train")):  # all are packed together
        given = {}
    total = sum(given.values())
    batch_sizes = {task: pool.batch_size for pool in pools for task in pool.tasks}

    return {
        "rows_read": sum(stored.manifest.rows_read for stored in store.inputs),
        "rows_dropped": dict(dropped),
        "rows": rows,
        "rows_per_epoch": rows_per_epoch,
        "steps_per_epoch": len(plan),
        "overlap": division.overlap,
        "published_splits": {item.origin: item.split for item in store.listing.inputs if item.split},
        "inputs": [
            {
                "path": stored.input.origin,
                "task": stored.input.task,
                "split": stored.input.split,
                "format": stored.input.description,
                "shapes": stored.manifest.shapes,
                "records": stored.manifest.rows_read - stored.manifest.unpacked,
                "rows_read": stored.manifest.rows_read,
                "rows_kept": stored.manifest.rows_read - sum(each.count for each in stored.manifest.dropped.values()),
                "rows_dropped": {reason: each.count for reason, each in stored.manifest.dropped.items()},
            }
            for stored in store.inputs
        ],
        "rejected_rows": store.rejected and str(store.rejected),
        "files_skipped": store.listing.skipped,
        "store": str(store.folder),
        "tasks": {
            task.name: {
                "rows": {split: counts.get(task, 0) for split, counts in division.records.items()},
                "batch_size": batch_sizes.get(task),
                "share": round(given.get(task, 0) / total, 4) if given else None,
            }
            for task in division.tasks
        },
    }


def _rows_in_an_epoch(plan: Plan) -> dict[Task, float]:
    """Or packs. Where a pool's last batch is dropped, it is shared out among its tasks."""
    order = plan.order if isinstance(plan, PackPlan) else plan
    given: dict[Task, float] = {}
    for pool in order.pools if isinstance(order, PoolPlan) else ():
        counts = pool.streams.quotas if pool.streams else pool.task_sizes
        given |= {
            task: count * pool.boundary(pool.steps) / pool.size for task, count in zip(pool.tasks, counts, strict=True)
        }
    return {task: float(count) for task, count in given.items()}


def warn_about_inputs(store: Store) -> None:
    listing = store.listing
    if listing.skipped:
        warn(f"Passed over files that are not data of a kind that the source reads: {some(listing.skipped)}.")
    filled = {stored.input.origin for stored in store.inputs if stored.manifest.rows_read}
    if empty := list(dict.fromkeys(item.origin for item in listing.inputs if item.origin not in filled)):
        warn(f"These inputs hold no rows: {some(empty)}.")
    first_of: dict[tuple[str, str | None], str] = {}
    if twins := [
        f"{first} and {item.origin}"
        for item in listing.inputs
        if item.files and (first := first_of.setdefault((item.full_name, item.split), item.origin)) != item.origin
    ]:
        warn(f"These files differ only in their endings, and each is read: {some(twins)}. Leave out any copy.")
    unsplit = (stored for stored in store.inputs if not stored.input.split)
    named = ((stored, name) for stored in unsplit for name in stored.manifest.columns if plain_name(name) == "split")
    for stored, name in islice(named, 1):
        warn(f"{stored.input.origin} has a column {name!r}. To go by it, set data.source.split_column=split.")
    firsts = {
        reason: stored.input.place(entry.first)
        for stored in reversed(store.inputs)
        for reason, entry in stored.manifest.dropped.items()
    }
    if dropped := [f"{count} for {reason} (first: {firsts[reason]})" for reason, count in _dropped(store).items()]:
        warn(f"Dropped rows: {', '.join(dropped)}." + f" They are listed in {store.rejected}." * bool(store.rejected))


def warn_about_unknown_tokens(store: Store, tokenizer: Tokenizer) -> None:
    """Goes by a few stretches of the column `input_ids`, since each place that is read maps megabytes around it."""
    loaded = tokenizer.pretrained
    if loaded.unk_token_id in (None, loaded.eos_token_id):
        return
    starts = np.arange(0, len(store), -(-len(store) // _STRETCHES))
    ids = store.read("input_ids", spans(starts, np.minimum(np.diff(starts, append=len(store)), _STRETCH_ROWS))).flat()
    unknown = int((ids == loaded.unk_token_id).sum())
    if (share := unknown / max(unknown + int(tokenizer.is_ordinary[ids].sum()), 1)) > _MOST_UNKNOWN:
        warn(
            f"About {share:.0%} of the tokens are unknown to the tokenizer, and teach nothing. "
            "Set model.name to a model for the language of the text."
        )


def _dropped(store: Store) -> Counter[str]:
    dropped: Counter[str] = Counter()
    for stored in store.inputs:
        dropped.update({reason: entry.count for reason, entry in stored.manifest.dropped.items()})
    return dropped
