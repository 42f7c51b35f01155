"""The few lines about the data that are printed before step 0."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ldata.common.errors import some
from ldata.common.hooks import hooks_of
from ldata.common.printable import printable
from ldata.runner.report.tables import cell, counted

if TYPE_CHECKING:
    from ldata.datamodule.base import DataModule

_TASKS_SHOWN, _SHAPES_SHOWN = 30, 4


def print_summary(data: "DataModule") -> None:
    """Prints the counts of a data module's report, with the lines and the columns that its recipe adds."""
    report = data.report()
    added = hooks_of(data).describe_report(report)
    # Wide enough never to squeeze the table; task names come from file names, so nothing is read as markup.
    console = Console(width=200, markup=False, highlight=False, emoji=False, soft_wrap=True)
    dropped = report["rows_dropped"]
    line = f"{report['rows_read']:,} rows read: {counted(report['rows'])}, {sum(dropped.values()):,} dropped"
    console.print(f"{line} ({counted(dropped)})" if dropped else line)
    for line in (*_input_lines(report["inputs"]), *added.lines):
        console.print(printable(line))
    console.print(f"An epoch has {report['steps_per_epoch']:,} steps over {report['rows_per_epoch']:,} {added.unit}")
    console.print(_task_table(report, {"share": "share", "batch_size": "batch", **added.task_columns}))
    if len(report["tasks"]) > _TASKS_SHOWN:
        console.print(f"... and {len(report['tasks']) - _TASKS_SHOWN:,} more tasks")
    console.print(f"Prepared data: {report['store']}")


def _task_table(report: Mapping[str, Any], headings: Mapping[str, str]) -> Table:
    tasks = list(report["tasks"].items())[:_TASKS_SHOWN]
    _, first = tasks[0]
    words = [key for key in headings if isinstance(first.get(key), str)]
    figures = [key for key in headings if key in first and key not in words]
    splits = [split for split, count in report["rows"].items() if count]
    table = Table("task", box=None, pad_edge=False)
    for split in splits:
        table.add_column(split, justify="right")
    for key in (*words, *figures):
        table.add_column(headings[key], justify="left" if key in words else "right")
    for name, task in tasks:
        values = [name, *(task["rows"][split] for split in splits), *(task[key] for key in (*words, *figures))]
        table.add_row(*(Text(printable(cell(value))) for value in values))
    return table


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
