"""Bad rows: reported together when they stop a run, and listed in a file when they are skipped."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from ldata.common.errors import BadRow, UserError
from ldata.common.files import digest_of, open_whole
from ldata.sources.inputs import Input
from ldata.store.manifest import BLANK, PARTS, Dropped, Manifest

FAULTS_SHOWN = 5


class Faults(Exception):
    """Ends the preparation of a part. Its arguments are (place, message) pairs."""


def faults_error(faults: Sequence[tuple[str, str]], columns: Mapping[str, str | None]) -> UserError:
    mapped = ", ".join(f"{name} from {column!r}" for name, column in columns.items() if column)
    note = f" (data.source.columns reads {mapped}.)" if mapped else ""
    (place, message), *more = faults[:FAULTS_SHOWN]
    lines = [f"{place}: {message}{note} To drop and count such rows instead, set data.source.on_bad_row=skip."]
    lines += [f"  {later}: {'the same.' if text == message else text}" for later, text in more]
    return UserError("\n".join([*lines, "  There may be more."] if len(faults) >= FAULTS_SHOWN else lines))


class Rejections(contextlib.ExitStack):
    """Counts the dropped rows of a part, and on leaving publishes their list. Blank ones are only counted."""

    def __init__(self, store: Path, part_digest: str) -> None:
        super().__init__()
        self._path = store / PARTS / f"{part_digest}.rejected"
        self.dropped: dict[str, Dropped] = {}
        self.lists: list[str] = []

    def add(self, number: int, fault: BadRow, *, is_fault: bool) -> None:
        entry = self.dropped.setdefault(fault.reason, Dropped(0, number, is_fault))
        entry.count, entry.first = entry.count + 1, min(entry.first, number)
        if fault.reason != BLANK:
            if not self.lists:
                self._file, self.lists = self.enter_context(open_whole(self._path)), [self._path.name]
            message = str(fault).encode(errors="replace").decode()
            self._file.write(msgspec.json.encode([number, fault.reason, message]) + b"\n")


def write_rejected(store: Path, inputs: Sequence[Input], manifests: Sequence[Manifest]) -> Path | None:
    """One list for these inputs under their present names, since a part's own does not know where its file is."""
    listed = [(item, manifest) for item, manifest in zip(inputs, manifests, strict=True) if manifest.rejected]
    path = store / "rejected" / f"{digest_of([(item.origin, manifest.digest) for item, manifest in listed])}.jsonl"
    if listed and not path.exists():
        with contextlib.suppress(OSError), open_whole(path) as target:  # a read-only store serves without it
            for item, name in ((item, name) for item, manifest in listed for name in manifest.rejected):
                with (store / PARTS / name).open("rb") as file:
                    for number, reason, message in map(msgspec.json.decode, file):
                        origin, line = item.locate(number)
                        entry = {"file": origin, "line": line, "reason": reason, "message": message}
                        target.write(msgspec.json.encode(entry) + b"\n")
    return path if listed and path.exists() else None
