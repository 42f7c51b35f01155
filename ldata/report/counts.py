"""Accounts for every row that was read."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ldata.errors import some, warn
from ldata.sampling.division import Division
from ldata.sampling.packing import PackPlan
from ldata.sampling.plan import Plan, PoolPlan
from ldata.sources.source import Listing
from ldata.store.store import Store


def build_report(store: Store, listing: Listing, division: Division, plans: Mapping[str, Plan]) -> dict[str, Any]:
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
    batch_sizes = {task: pool.batch_size for pool in pools for task in pool.tasks}

    return {
        "rows_read": sum(stored.manifest.rows_read for stored in store.inputs),
        "rows_dropped": dict(dropped),
        "rows": rows,
        "rows_per_epoch": rows_per_epoch,
        "steps_per_epoch": len(plan),
        "overlap": division.overlap,
        "published_splits": {item.origin: item.split for item in listing.inputs if item.split},
        "files_skipped": listing.skipped,
        "store": str(store.folder),
        "tasks": {
            task.name: {
                "rows": {split: counts.get(task, 0) for split, counts in division.records.items()},
                "batch_size": batch_sizes.get(task),
            }
            for task in division.tasks
        },
    }


def warn_about_inputs(store: Store, listing: Listing) -> None:
    if listing.skipped:
        warn(f"Passed over files that are not data of a kind that the source reads: {some(listing.skipped)}.")
    if empty := [stored.input.origin for stored in store.inputs if not stored.manifest.rows_read]:
        warn(f"These inputs hold no rows: {some(empty)}.")
    firsts = {
        reason: stored.input.place(entry.first)
        for stored in reversed(store.inputs)
        for reason, entry in stored.manifest.dropped.items()
    }
    if dropped := [f"{count} for {reason} (first: {firsts[reason]})" for reason, count in _dropped(store).items()]:
        warn(f"Dropped rows: {', '.join(dropped)}.")


def _dropped(store: Store) -> Counter[str]:
    dropped: Counter[str] = Counter()
    for stored in store.inputs:
        dropped.update({reason: entry.count for reason, entry in stored.manifest.dropped.items()})
    return dropped
