"""Writes a retrieval set's rankings in TREC's formats, and the metrics of each of its queries."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from ldata import UserError
from ldata.common import open_whole, warn

_NOT_IN_AN_ID = re.compile(r"[\s%]")  # white space divides a line's fields


@dataclass(frozen=True)
class RunFiles:
    """The folder that holds one set's `run.trec`, `qrels.trec` and `queries.jsonl`."""

    folder: Path

    def write(
        self,
        prefix: str,
        query_ids: Sequence[object],
        document_ids: Sequence[object],
        rankings: Sequence[Mapping[int, float]],
        grades: Sequence[Mapping[int, float]],
        metrics: Sequence[Mapping[str, float]],
    ) -> None:
        """Replaces the three files. All arguments but `prefix` and `document_ids` have an item for each query.

        Args:
            prefix: That of the metrics, such as "with_examples/", which makes a subfolder.
            rankings: The similarity of each document that was found, by its index and the best first.
        """
        if any(grade != int(grade) for relevant in grades for grade in relevant.values()):
            warn(f"{self.folder.name} has fractional grades, and trec_eval reads only whole ones. Scale them first.")
        queries = list(map(_as_field, query_ids))
        run = (
            f"{query} Q0 {_as_field(document_ids[index])} {rank} {score:.9g} ldata"
            for query, ranking in zip(queries, rankings, strict=True)
            for rank, (index, score) in enumerate(ranking.items(), 1)
        )
        qrels = (
            f"{query} 0 {_as_field(document_ids[index])} {grade:g}"
            for query, relevant in zip(queries, grades, strict=True)
            for index, grade in relevant.items()
        )
        of_queries = (
            json.dumps({"query_id": query, **scores}, ensure_ascii=False)
            for query, scores in zip(queries, metrics, strict=True)
        )
        for name, lines in {"run.trec": run, "qrels.trec": qrels, "queries.jsonl": of_queries}.items():
            _write_lines(self.folder / prefix / name, lines)


def _as_field(identifier: object) -> str:
    return _NOT_IN_AN_ID.sub(lambda match: quote(match[0]), str(identifier))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    try:
        with open_whole(path) as file:
            file.writelines(f"{line}\n".encode() for line in lines)
    except OSError as error:
        raise UserError(f"model.rankings_dir: {path} cannot be written ({error}). Choose another folder.") from error
