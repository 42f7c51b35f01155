"""Bad rows: reported together when they stop a run, and listed in a file when they are skipped."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from ldata.common.cache_layout import part_rejections, parts_folder, source_rejections
from ldata.common.errors import BadRow, UserError
from ldata.common.files import digest_of, open_whole
from ldata.sources.advice import SAMPLE_OPENING
from ldata.sources.columns import Mapped
from ldata.sources.inputs import Input
from ldata.store.manifest import BLANK, Dropped, Manifest

FAULTS_SHOWN = 5


class Faults(Exception):
    """Ends the preparation of a part. Its arguments are (place, message) pairs."""


def faults_error(faults: Sequence[tuple[str, str]], columns: Mapping[str, Mapped]) -> UserError:
    """Returns the error that shows the first few (place, message) pairs, and which columns the user has mapped."""
    mapped = ", ".join(f"{name} from {column!r}" for name, column in columns.items() if column)
    note = f" (data.source.columns reads {mapped}.)" if mapped else ""
    (first_place, first_message), *later_faults = faults[:FAULTS_SHOWN]
    lines = [
        f"{first_place}: {first_message}{note} To drop and count such rows instead, set data.source.on_bad_row=skip."
    ]
    for place, message in later_faults:
        is_same = message.partition(SAMPLE_OPENING)[0] == first_message.partition(SAMPLE_OPENING)[0]
        lines.append(f"  {place}: {'the same.' if is_same else message}")
    if len(faults) >= FAULTS_SHOWN:
        lines.append("  There may be more.")
    return UserError("\n".join(lines))


class Rejections(contextlib.ExitStack):
    """Counts the dropped rows of a part, and publishes their list when its `with` block ends.

    Attributes:
        dropped: The counts, by reason.
        lists: The name of the file that lists the rows. It is empty until there is a row to list.
    """

    def __init__(self, store: Path, part_digest: str) -> None:
        super().__init__()
        self._path = part_rejections(store, part_digest)
        self.dropped: dict[str, Dropped] = {}
        self.lists: list[str] = []

    def add(self, number: int, fault: BadRow, *, is_fault: bool) -> None:
        """Counts the row of that number, and lists it unless it is blank."""
        entry = self.dropped.setdefault(fault.reason, Dropped(0, number, is_fault))
        entry.count += 1
        entry.first = min(entry.first, number)
        if fault.reason == BLANK:
            return
        if not self.lists:
            self._file = self.enter_context(open_whole(self._path))
            self.lists = [self._path.name]
        message = str(fault).encode(errors="replace").decode()  # it may quote a lone surrogate
        self._file.write(msgspec.json.encode([number, fault.reason, message]) + b"\n")


def write_rejected(store: Path, inputs: Sequence[Input], manifests: Sequence[Manifest]) -> Path | None:
    """Writes one list of the dropped rows of all these inputs, and returns its path.

    The list names each input as it is called at present, which a part's own list cannot. The result is None if there
    is no row to list, or if the list cannot be written.
    """
    listed = [(item, manifest) for item, manifest in zip(inputs, manifests, strict=True) if manifest.rejected]
    if not listed:
        return None
    path = source_rejections(store, digest_of([(item.origin, manifest.digest) for item, manifest in listed]))
    if not path.exists():
        with contextlib.suppress(OSError), open_whole(path) as target:  # a read-only store serves without it
            for item, manifest in listed:
                target.writelines(_rejected_lines(store, item, manifest))
    return path if path.exists() else None


def _rejected_lines(store: Path, item: Input, manifest: Manifest) -> Iterator[bytes]:
    for name in manifest.rejected:
        with (parts_folder(store) / name).open("rb") as file:
            for number, reason, message in map(msgspec.json.decode, file):
                origin, line = item.locate(number)
                entry = {"file": origin, "line": line, "reason": reason, "message": message}
                yield msgspec.json.encode(entry) + b"\n"
