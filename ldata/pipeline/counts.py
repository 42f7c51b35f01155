"""Accounts for every row that was read."""

from collections import Counter
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from ldata.common.errors import some, warn
from ldata.common.ragged import spans
from ldata.common.split_names import SPLITS
from ldata.pipeline.prepared import Prepared
from ldata.sampling.plan import BasePlan
from ldata.sources.columns import plain_column_name
from ldata.store.store import Store
from ldata.text.tokenizer import Tokenizer

_STRETCHES, _STRETCH_ROWS = 8, 25
_MOST_UNKNOWN = 0.1


def build_report(prepared: Prepared, plan: BasePlan) -> dict[str, Any]:
    """Returns the result of `DataModule.report`, given the training plan."""
    store, splits = prepared.store, prepared.splits
    dropped = _dropped(store)
    if splits.over_cap:
        dropped["over_task_cap"] = sum(splits.over_cap.values())

    rows = {split: sum(counts.values()) for split, counts in splits.records.items()}
    given = plan.rows_by_task()
    if plan.packs is not None and len(given) == 1 < len(prepared.rows("train")):  # all tasks are packed together
        given = {}
    total = sum(given.values())
    batch_sizes = {task: pool.batch_size for pool in plan.pools for task in pool.tasks}

    return {
        "rows_read": sum(stored.manifest.rows_read for stored in store.inputs),
        "rows_dropped": dict(dropped),
        "rows": rows,
        "rows_per_epoch": plan.rows_per_epoch(),
        "steps_per_epoch": len(plan),
        "overlap": splits.overlap,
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
                "rows": {split: counts.get(task, 0) for split, counts in splits.records.items()},
                "batch_size": batch_sizes.get(task),
                "share": round(given.get(task, 0) / total, 4) if given else None,
            }
            for task in splits.tasks
        },
    }


def count_chunks(prepared: Prepared) -> dict[str, Any]:
    """Returns further entries for the report of a recipe that stores each row's "_length", and its "_lost" tokens."""
    return {
        "chunks": {split: sum(map(len, tasks.values())) for split, tasks in prepared.splits.rows.items()},
        "tokens": {split: prepared.total("_length", split) for split in SPLITS},
        "rows_truncated": sum(prepared.count_nonzero("_lost", split) for split in SPLITS),
        "tokens_lost": sum(prepared.total("_lost", split) for split in SPLITS),
    }


def describe_chunks(report: Mapping[str, Any]) -> str:
    """Puts the entries of `count_chunks` into words."""
    line = f"{sum(report['chunks'].values()):,} chunks of {sum(report['tokens'].values()):,} tokens in all"
    if report["rows_truncated"]:
        line += f"; truncation took {report['tokens_lost']:,} tokens from {report['rows_truncated']:,} rows"
    return line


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
    named = (
        (stored, name) for stored in unsplit for name in stored.manifest.columns if plain_column_name(name) == "split"
    )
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
