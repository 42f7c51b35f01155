"""A preview's figures as tables of text, which the terminal and the page both show."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_MOST_LINES = 30


class Table(NamedTuple):
    title: str
    headings: list[str]
    lines: list[list[str]]
    left_out: int


def headline(preview: Mapping[str, Any]) -> str:
    rows = ", ".join(f"{count:,} {split}" for split, count in preview["rows"].items())
    return (
        f"{preview['rows_read']:,} rows read: {rows}, {sum(preview['rows_dropped'].values()):,} dropped. "
        f"An epoch has {preview['steps_per_epoch']:,} steps."
    )


def sample_line(preview: Mapping[str, Any]) -> str:
    sample = preview["sample"]
    return f"{sample['rows']:,} {sample['split']} rows in {sample['batches']:,} batch{'es' * (sample['batches'] > 1)}"


def batch_title(batch: Mapping[str, Any]) -> str:
    epoch = f", epoch {batch['epoch']}" * (batch["split"] == "train")
    return f"Step {batch['step']:,} ({batch['split']}{epoch}): {len(batch['rows'])} of {batch['size']} rows"


def text_title(text: Mapping[str, Any]) -> str:
    lost = f"{text['tokens_lost']:,} cut" if text["tokens_lost"] else ""
    sees = f"a position sees {text['visible_share']:.0%}" if "visible_share" in text else ""
    return ", ".join(filter(None, (f"{text['length']:,} tokens", lost, sees, text["note"])))


def tables(preview: Mapping[str, Any]) -> Iterator[Table]:
    inputs = [
        [item["path"], item["split"], item["rows_read"], item["rows_kept"], counted(item["rows_dropped"])]
        for item in preview["inputs"]
    ]
    yield _table("Sources", ["file", "published as", "read", "kept", "dropped"], inputs)

    tasks = [
        [name, *task["rows"].values(), task["batch_size"], task["share"]] for name, task in preview["tasks"].items()
    ]
    yield _table("Tasks", ["task", *preview["rows"], "batch", "of an epoch"], tasks)

    if lengths := [
        [role, *own["percentiles"].values(), own["longest"], own["cut_share"], own["padding_share"], own["label_share"]]
        for role, own in preview["lengths"].items()
    ]:
        headings = ["text", "5%", "50%", "90%", "99%", "longest", "cut", "padding", "labels"]
        yield _table(f"Lengths in tokens, in {sample_line(preview)}", headings, lengths)

    if len(preview["mix"]) > 1:
        mix = [[name, *shares.values()] for name, shares in preview["mix"].items()]
        yield _table("The mix in those batches", ["source", "rows", "tokens"], mix)

    if examples := [
        [task, f"{own['drawn']:.2f}", f"{own['used']:.2f}", own["queries_with_any"]]
        for task, own in preview["examples"].items()
    ]:
        yield _table("In-context examples for a query", ["task", "drawn", "used", "queries with any"], examples)

    repeats = [
        [f"within {split}", own["rows"], own["share"], " and ".join(own["example"])]
        for split, own in preview["duplicates"].items()
    ]
    for pair, count in preview["overlap"].items():
        first, second = pair.split("/")
        repeats.append([f"{second}, also in {first}", count, count / max(preview["rows"][second], 1), None])
    title = "Duplicates, by split key" + "; no key is in two splits" * (not preview["overlap"])
    yield _table(title, ["where", "rows", "share", "such as"], repeats)


def _table(title: str, headings: list[str], lines: list[list[Any]]) -> Table:
    """Without the columns that say nothing."""
    columns = [index for index in range(len(headings)) if any(line[index] not in (None, "") for line in lines)]
    shown = [[cell(line[index]) for index in columns] for line in lines[:_MOST_LINES]]
    return Table(title, [headings[index] for index in columns], shown, len(lines) - len(shown))


def cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.1%}"
    return f"{value:,}" if isinstance(value, int) else value or "-"


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "0"
