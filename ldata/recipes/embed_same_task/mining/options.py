"""The options of `python -m ldata.mine`, and the files that they name."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ldata import UserError
from ldata.common import check_choice, check_int, check_number, local_folder
from ldata.sources import Input


@dataclass(frozen=True)
class Mining:
    """The options under `mine`: which negatives to add, and where to write the rows.

    Args:
        output: A `.jsonl` file for one input; else a folder, which gets a file for each task and split.
        negatives: How many to add to each row.
        range_min: The first rank that is a candidate. Ranks count from 0, and leave out the query's positives.
        range_max: Candidates end before this rank.
        margin: A negative's similarity is at least this far below that of the row's least similar positive.
        sampling: "top" takes the first candidates, "random" any.
        corpus: A source of further passages.
        cross_encoder: A model that gives every text of a row a teacher score. It is a name, or a mapping of `name`,
            `revision`, `trust_remote_code` and `from_pretrained`.
        teacher_margin: The same as `margin`, for those scores.
    """

    output: str | None = None
    negatives: int = 7
    range_min: int = 0
    range_max: int = 100
    margin: float | None = 0.0
    sampling: str = "top"
    corpus: Any = field(default=None, repr=False)
    cross_encoder: str | dict[str, Any] | None = None
    teacher_margin: float | None = None

    def __post_init__(self) -> None:
        check_int("mine.negatives", self.negatives, 0)
        check_int("mine.range_min", self.range_min, 0)
        check_int("mine.range_max", self.range_max, self.range_min + max(self.negatives, 1))
        check_choice("mine.sampling", self.sampling, ("top", "random"))
        for name in ("margin", "teacher_margin"):
            if getattr(self, name) is not None:
                check_number(f"mine.{name}", getattr(self, name))
        if self.output is None:
            raise UserError("mine.output is not set. Set it to a .jsonl file, or for several inputs to a folder.")
        if self.cross_encoder is None and (self.teacher_margin is not None or not self.negatives):
            raise UserError("mine.teacher_margin and mine.negatives=0 are for teacher scores. Set mine.cross_encoder.")

    def targets(self, inputs: Sequence[Input]) -> dict[Path, list[Input]]:
        """Returns what `files` does, and raises `UserError` if one of the files exists."""
        targets = self.files(inputs)
        for path in targets:
            if path.exists():
                raise exists_error(path)
        return targets

    def files(self, inputs: Sequence[Input]) -> dict[Path, list[Input]]:
        """Returns the files to write, each with its inputs. A source reads the same tasks and splits from their names.

        Raises `UserError` if they cannot be made.
        """
        output = local_folder("mine.output", self.output)
        targets: dict[Path, list[Input]] = {}
        for item in inputs:
            name = f"{item.task}/{item.split}.jsonl" if item.split else f"{item.task}.jsonl"
            targets.setdefault(output / name, []).append(item)
        if output.suffix in (".jsonl", ".json"):
            if len(targets) > 1:
                raise UserError(
                    f"mine.output is one file, and there are {len(targets)} tasks or splits. Give a folder."
                )
            targets = {output: list(inputs)}
        first_path = next(iter(targets))
        nearest_existing = next(parent for parent in first_path.absolute().parents if os.path.lexists(parent))
        if nearest_existing.is_file():
            raise UserError(f"mine.output: a file is in the way of {output}. Choose another place.")
        try:
            tempfile.TemporaryFile(dir=nearest_existing).close()
        except OSError as error:
            raise UserError(
                f"mine.output: nothing can be written in {nearest_existing} ({error.strerror}). Choose another place."
            ) from error
        return targets


def exists_error(path: Path) -> UserError:
    """Returns the error for an output that is there already."""
    return UserError(f"mine.output: {path} exists. Remove it, or choose another place.")


def keeps_margin(score: float, least_positive: float, margin: float | None) -> bool:
    """Returns whether a score is more than the margin below that of the least positive. Any is, without a margin."""
    return margin is None or score < least_positive - margin
