"""The few lines about the data that are printed before step 0."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ldata.common.errors import some
from ldata.common.printable import printable
from ldata.runner.report.tables import cell, counted

_TASKS_SHOWN, _SHAPES_SHOWN = 30, 4
_COLUMNS = {
    "type": "type",
    "share": "share",
    "batch_size": "batch",
    "group_size": "group",
    "in_batch_negatives": "in-batch",
    "examples": "examples",
    "queries_cut": "cut queries",
    "passages_cut": "cut passages",
}


def print_summary(report: Mapping[str, Any]) -> None:
    # Wide enough never to squeeze the table; task names come from file names, so nothing is read as markup.
    console = Console(width=200, markup=False, highlight=False, emoji=False, soft_wrap=True)
    rows, dropped = report["rows"], report["rows_dropped"]
    reasons = f" ({counted(dropped)})" if dropped else ""
    console.print(f"{report['rows_read']:,} rows read: {counted(rows)}, {sum(dropped.values()):,} dropped{reasons}")
    for line in _input_lines(report["inputs"]):
        console.print(printable(line))
    if "chunks" in report:
        console.print(_chunk_line(report))
    if report.get("contexts_cut") or report.get("references_cut"):
        console.print(
            f"Cut to length: {report['contexts_cut']:,} contexts, by {report['tokens_lost']:,} tokens in all, and "
            f"{report['references_cut']:,} references"
        )
    if report.get("negatives_left_out"):
        console.print(f"data.max_stored_negatives leaves out {report['negatives_left_out']:,} negatives")
    unit = "chunks" if "chunks" in report else "rows"
    console.print(f"An epoch has {report['steps_per_epoch']:,} steps over {report['rows_per_epoch']:,} {unit}")

    tasks = list(report["tasks"].items())
    splits = [split for split in rows if rows[split]]
    keys = [key for key in _COLUMNS if key in tasks[0][1]]
    table = Table(box=None, pad_edge=False)
    for heading in ("task", *splits, *(_COLUMNS[key] for key in keys)):
        table.add_column(heading, justify="left" if heading in ("task", "type") else "right")
    for name, task in tasks[:_TASKS_SHOWN]:
        values = [name, *(task["rows"][split] for split in splits), *(task[key] for key in keys)]
        table.add_row(*(Text(printable(cell(value))) for value in values))
    console.print(table)
    if len(tasks) > _TASKS_SHOWN:
        console.print(f"... and {len(tasks) - _TASKS_SHOWN:,} more tasks")
    console.print(f"Prepared data: {report['store']}")


def _input_lines(inputs: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """What the inputs were taken to be: a line for each kind, and for each published split."""
    kinds, splits = defaultdict(list), defaultdict(list)
    for item in inputs:
        if item["records"]:
            shapes = f", as {'; '.join(item['shapes'][:_SHAPES_SHOWN])}" if item["shapes"] else ""
            kinds[item["format"] + shapes].append(item["path"])
            splits[item["split"]].append(item["path"])
    for kind, paths in list(kinds.items())[:_TASKS_SHOWN]:
        yield f"Read {some(list(dict.fromkeys(paths)), 1)}: {kind}"
    for split, paths in splits.items():
        if split:
            yield f"The source gives the {split} split: {some(paths, 2)}"


def _chunk_line(report: Mapping[str, Any]) -> str:
    line = f"{sum(report['chunks'].values()):,} chunks of {sum(report['tokens'].values()):,} tokens in all"
    if report.get("sentences_cut"):
        line += f"; {report['sentences_cut']:,} end inside a sentence that is too long for one"
    if report["rows_truncated"]:
        line += f"; truncation took {report['tokens_lost']:,} tokens from {report['rows_truncated']:,} rows"
    if "labels" in report:
        line += f"; {sum(report['labels'].values()):,} tokens are labels"
    if "packs" in report:
        line += f"; training has {report['packs']:,} packs, {report['pack_fill']:.1%} full"
    return line
