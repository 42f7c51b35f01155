"""A preview for a terminal. Brackets say all that colours do, so that nothing is lost in a pipe."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import IO, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ldata.common.printable import printable
from ldata.runner.report.tables import batch_title, headline, tables, text_title

_STYLES = {"label": "green", "masked": "bold magenta", "example": "cyan", "padding": "dim", "special": "dim"}
_ROLE_STYLES = {"positive": "bold green", "negative": "bold red"}
_BRACKETS = {"label": "⟦⟧", "masked": "⟦⟧", "example": "⟪⟫"}
_LEGEND = "⟦label⟧, ⟦input→label⟧ where they differ, ⟪in-context example⟫; format=html shows long texts whole"
_MOST_PIECES, _MOST_TEXTS, _MOST_PADDING = 240, 9, 8


def print_preview(preview: Mapping[str, Any], file: IO[str]) -> None:
    console = Console(file=file, highlight=False, width=None if file.isatty() else 10_000)

    def say(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    say(headline(preview), "bold")
    for title, headings, lines, left_out in tables(preview):
        table = Table(box=None, pad_edge=False, header_style="dim")
        for index, heading in enumerate(headings):
            is_number = index and all(line[index][0] in "-0123456789" for line in lines)
            table.add_column(heading, justify="right" if is_number else "left", overflow="fold")
        for line in lines:
            table.add_row(*(Text(printable(cell)) for cell in line))
        console.line()
        say(title, "bold")
        console.print(table)
        if left_out:
            say(f"... and {left_out:,} more; format=json has all")
    for batch in preview["batches"]:
        console.line()
        say(batch_title(batch), "bold")
        for row in batch["rows"]:
            console.line()
            say("; ".join([row["place"], *(f"{name}: {value}" for name, value in row["values"].items())]), "blue")
            for text in row["texts"][:_MOST_TEXTS]:
                role = Text(printable(text["role"]), _ROLE_STYLES.get(text["role"], "bold"))
                about = Text(f" ({text_title(text)}) ", "dim")
                console.print(Text.assemble("  ", role, about, _tokens(text["tokens"])), soft_wrap=True)
            if len(row["texts"]) > _MOST_TEXTS:
                say(f"  ... and {len(row['texts']) - _MOST_TEXTS} more", "dim")
    console.line()
    say(_LEGEND, "dim")
    for warning in preview["warnings"]:  # last, where they stay in sight
        say(f"warning: {warning}", "yellow")


def _tokens(pieces: Sequence[Mapping[str, Any]]) -> Text:
    padding = [index for index, piece in enumerate(pieces) if piece["mark"] == "padding"]
    if len(padding) > _MOST_PADDING:
        pieces = _elided(pieces, padding[_MOST_PADDING // 2], padding[-_MOST_PADDING // 2], "of padding")
    if len(pieces) > _MOST_PIECES:
        pieces = _elided(pieces, _MOST_PIECES // 2, len(pieces) - _MOST_PIECES // 2, "more")
    line = Text()
    for mark, group in groupby(pieces, lambda piece: piece["mark"]):
        run = list(group)
        spelled = printable("".join(piece["text"] for piece in run))
        if mark == "masked":
            spelled += "→" + printable(" ".join(piece["label"] for piece in run))
        if mark in _BRACKETS:
            spelled = (
                " " * spelled.startswith(" ") + _BRACKETS[mark][0] + spelled.removeprefix(" ") + _BRACKETS[mark][1]
            )
        line.append(spelled, _STYLES.get(mark))
    return line


def _elided(pieces: Sequence[Mapping[str, Any]], start: int, stop: int, what: str) -> list[Mapping[str, Any]]:
    count = sum(len(piece["ids"]) for piece in pieces[start:stop])
    return [*pieces[:start], {"text": f" … {count:,} {what} … ", "ids": [], "mark": "special"}, *pieces[stop:]]
