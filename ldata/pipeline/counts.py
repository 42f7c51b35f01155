"""Accounts for every row that was read, in the report and in warnings."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ldata.common.errors import few_of_a_kind, some, warn
from ldata.common.ragged import Array, spans
from ldata.common.split_names import SPLITS
from ldata.pipeline.prepared import Prepared
from ldata.sampling.plan import BasePlan
from ldata.sources.columns import plain_column_name
from ldata.store.store import Store, StoredInput
from ldata.text.tokenizer import Tokenizer

# Tokens are looked at in this many stretches of this many rows, and a larger share of unknown ones gives a warning.
_STRETCHES = 8
_STRETCH_ROWS = 25
_MOST_UNKNOWN = 0.1
_ARCHIVE_OR_SHEET = re.compile(r"\.(zip|tgz|tar(\.\w+)?|(xls\w?|ods)/.*)$", re.IGNORECASE)


def build_report(prepared: Prepared, plan: BasePlan) -> dict[str, Any]:
    """Returns the result of `DataModule.report`, given the training plan."""
    store = prepared.store
    splits = prepared.splits
    dropped = _dropped_by_reason(store)
    if splits.over_cap:
        dropped["over_task_cap"] = sum(splits.over_cap.values())
    return {
        "rows_read": sum(stored.manifest.rows_read for stored in store.inputs),
        "rows_dropped": dict(dropped),
        "rows": {split: sum(counts.values()) for split, counts in splits.records.items()},
        "rows_per_epoch": plan.rows_per_epoch(),
        "steps_per_epoch": len(plan),
        "overlap": splits.overlap,
        "published_splits": {item.origin: item.split for item in store.listing.inputs if item.split},
        "inputs": [_report_input(stored) for stored in store.inputs],
        "rejected_rows": str(store.rejected) if store.rejected else None,
        "files_skipped": store.listing.skipped,
        "store": str(store.folder),
        "tasks": _report_tasks(prepared, plan),
    }


def _report_input(stored: StoredInput) -> dict[str, Any]:
    manifest = stored.manifest
    dropped = {reason: entry.count for reason, entry in manifest.dropped.items()}
    return {
        "path": stored.input.origin,
        "task": stored.input.task,
        "split": stored.input.split,
        "format": stored.input.description,
        "shapes": manifest.shapes,
        "records": manifest.rows_read - manifest.unpacked,
        "rows_read": manifest.rows_read,
        "rows_kept": manifest.rows_read - sum(dropped.values()),
        "rows_dropped": dropped,
    }


def _report_tasks(prepared: Prepared, plan: BasePlan) -> dict[str, Any]:
    """Returns each task's rows in each split, and its batch size and its share of an epoch where those are known."""
    epoch_rows = plan.rows_by_task()
    are_packed_together = plan.packs is not None and len(epoch_rows) == 1 and len(prepared.rows("train")) > 1
    knows_shares = bool(epoch_rows) and not are_packed_together
    total = sum(epoch_rows.values())
    batch_sizes = {task: pool.batch_size for pool in plan.pools for task in pool.tasks}

    report = {}
    for task in prepared.splits.tasks:
        report[task.name] = {
            "rows": {split: counts.get(task, 0) for split, counts in prepared.splits.records.items()},
            "batch_size": batch_sizes.get(task),
            "share": round(epoch_rows.get(task, 0) / total, 4) if knows_shares else None,
        }
    return report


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
    """Warns about files that were skipped, are empty or look like copies, dropped rows, and doubtful columns."""
    skipped = store.listing.skipped
    if skipped:
        message = f"Passed over files that are not data of a kind that the source reads: {some(skipped)}."
        if any(_ARCHIVE_OR_SHEET.search(origin) for origin in skipped):
            message += " Name an archive in data.source.path, or a sheet in data.source.sheet, to have it read."
        warn(message)
    _warn_about_empty_inputs(store)
    _warn_about_copies(store)
    _warn_about_split_column(store)
    _warn_about_dropped_rows(store)
    with few_of_a_kind():
        for stored in store.inputs:
            for doubt in stored.manifest.doubts:
                warn(f"{stored.input.origin}: {doubt}")


def _warn_about_empty_inputs(store: Store) -> None:
    with_rows = {stored.input.origin for stored in store.inputs if stored.manifest.rows_read}
    empty = list(dict.fromkeys(item.origin for item in store.listing.inputs if item.origin not in with_rows))
    if empty:
        warn(f"These inputs hold no rows: {some(empty)}.")


def _warn_about_copies(store: Store) -> None:
    first_origins: dict[tuple[str, str | None], str] = {}
    twins = []
    for item in store.listing.inputs:
        if not item.files:
            continue
        first_origin = first_origins.setdefault((item.full_name, item.split), item.origin)
        if first_origin != item.origin:
            twins.append(f"{first_origin} and {item.origin}")
    if twins:
        warn(f"These files differ only in their endings, and each is read: {some(twins)}. Leave out any copy.")


def _warn_about_split_column(store: Store) -> None:
    """Warns once, about the first input that is in no published split but has a column called "split"."""
    for stored in store.inputs:
        if stored.input.split:
            continue
        for name in stored.manifest.columns:
            if plain_column_name(name) == "split":
                warn(f"{stored.input.origin} has a column {name!r}. To go by it, set data.source.split_column=split.")
                return


def _warn_about_dropped_rows(store: Store) -> None:
    dropped = _dropped_by_reason(store)
    if not dropped:
        return
    first_places: dict[str, str] = {}
    for stored in store.inputs:
        for reason, entry in stored.manifest.dropped.items():
            first_places.setdefault(reason, stored.input.place(entry.first))
    counts = [f"{count} for {reason} (first: {first_places[reason]})" for reason, count in dropped.items()]
    message = f"Dropped rows: {', '.join(counts)}."
    if store.rejected:
        message += f" They are listed in {store.rejected}."
    warn(message)


def warn_about_unknown_tokens(store: Store, tokenizer: Tokenizer, columns: Sequence[str] = ("input_ids",)) -> None:
    """Warns if many tokens in those columns are the tokenizer's unknown token. It looks at some rows only."""
    loaded = tokenizer.pretrained
    if loaded.unk_token_id in (None, loaded.eos_token_id):
        return
    ids = np.concatenate([_some_tokens(store, column) for column in columns])
    unknown = int((ids == loaded.unk_token_id).sum())
    ordinary = int(tokenizer.is_ordinary[ids].sum())
    share = unknown / max(unknown + ordinary, 1)
    if share > _MOST_UNKNOWN:
        warn(
            f"About {share:.0%} of the tokens are unknown to the tokenizer, and teach nothing. "
            "Set model.name to a model for the language of the text."
        )


def warn_about_spelled_tokens(store: Store, tokenizer: Tokenizer, column: str, advice: str) -> None:
    """Warns if a column of ids spells a special token letter by letter. It looks at some rows only.

    Args:
        advice: A sentence that says what to do if the token was meant.
    """

    def look() -> list[Any]:
        row_ids = _some_rows(store)
        texts = [tokenizer.decode(ids[tokenizer.is_ordinary[ids]].tolist()) for ids in store.read(column, row_ids)]
        found = [index for index, text in enumerate(texts) if tokenizer.protect(text) != text]
        if not found:
            return []
        special = [token.content for token in tokenizer.pretrained.added_tokens_decoder.values() if token.special]
        spelled = [token for token in special if any(token in texts[index] for index in found)]
        return [int(row_ids[found[0]]), f"{len(found)} of {len(row_ids)} sampled rows spell {some(spelled)}"]

    if finding := store.cache.get(["spelled tokens", column], look):
        first_row, words = finding
        warn(
            f"{words}, which is read as plain letters and not as the special token (first: {store.place(first_row)}). "
            f"{advice}"
        )


def _some_tokens(store: Store, column: str) -> Array:
    if store.holds_texts(column):
        return store.texts.tokens(store.read(column, _some_rows(store), first=2).flat()).flat()
    return store.read(column, _some_rows(store)).flat()


def _some_rows(store: Store) -> Array:
    """Returns the ids of a few stretches of rows, since each place that is read maps megabytes around it."""
    starts = np.arange(0, len(store), math.ceil(len(store) / _STRETCHES))
    lengths = np.minimum(np.diff(starts, append=len(store)), _STRETCH_ROWS)
    return spans(starts, lengths)


def _dropped_by_reason(store: Store) -> Counter[str]:
    dropped: Counter[str] = Counter()
    for stored in store.inputs:
        dropped.update({reason: entry.count for reason, entry in stored.manifest.dropped.items()})
    return dropped
