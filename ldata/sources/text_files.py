"""Text whose rows are paragraphs, or whole files. A row has the column `text`."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

from ldata.common.errors import BadRow
from ldata.common.files import digest_of, file_digest
from ldata.sources.inputs import Advance, Input, NumberedRows, Part, Row
from ldata.sources.reading import not_utf8
from ldata.sources.streams import TextFile, is_whole_text


@dataclass(frozen=True, kw_only=True)
class ParagraphsInput(Input):
    """A row has the number of its first line."""

    unit = "line"
    form = container = "text by paragraph"

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        lines, size, limit = list[str](), 0, self.reading.max_record_bytes
        with self.text_file.open_text() as file:
            for number in count(1):
                advance(len(line := file.readline(limit + 1)))
                if line.strip():
                    lines.append(line.rstrip("\r\n"))
                    if (size := size + len(line)) > limit:
                        raise self.reading.too_large(self.place(number + 1 - len(lines)))
                    continue
                if lines:
                    yield number - len(lines), _row("\n".join(lines))
                if not line:
                    return
                lines, size = [], 0


@dataclass(frozen=True, kw_only=True)
class WholeFilesInput(Input):
    """The files of one folder, each a row that also has its name as `id`."""

    unit = "line"
    form = container = "text by file"

    origins: tuple[str, ...]

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        for number, (path, origin) in enumerate(zip(self.files, self.origins, strict=True), 1):
            with TextFile(path, origin, self.reading).open_text() as file:
                text = file.read(self.reading.max_record_bytes + 1)
            self.reading.check_size(len(text), origin)
            advance(len(text))
            yield number, _row(text.replace("\r\n", "\n"), id=PurePosixPath(origin).stem)

    def digest(self, memo_dir: Path) -> str:
        return digest_of(
            [*self.how_it_is_read(), [path.name for path in self.files], file_digest(self.files, memo_dir)]
        )

    @property
    def row_origins(self) -> tuple[str, ...]:
        return self.origins


def _row(text: str, **more: str) -> Row | BadRow:
    return {"text": text, **more} if is_whole_text(text) else not_utf8()
