"""Reads text whose rows are paragraphs, or whole files. A row has the column `text`."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

from ldata.common.errors import BadRow
from ldata.common.files import digest_of, file_digest
from ldata.sources.inputs import Advance, Input, NumberedRows, Part, Row
from ldata.sources.reading import not_utf8
from ldata.sources.streams import TextFile, was_utf8


@dataclass(frozen=True, kw_only=True)
class ParagraphsInput(Input):
    """A text file whose rows are divided by blank lines. A row has the number of its first line."""

    unit = "line"
    form = container = "text by paragraph"

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        limit = self.reading.max_record_bytes
        paragraph: list[str] = []
        paragraph_size = 0
        with self.text_file.open_text() as file:
            for number in count(1):
                line = file.readline(limit + 1)
                advance(len(line))
                if line.strip():
                    paragraph_size += len(line)
                    if paragraph_size > limit:
                        raise self.reading.too_large(self.place(number - len(paragraph)))
                    paragraph.append(line.rstrip("\r\n"))
                elif paragraph:  # a blank line ends it, as does the end of the file
                    yield number - len(paragraph), _text_row("\n".join(paragraph))
                    paragraph = []
                    paragraph_size = 0
                if not line:
                    return


@dataclass(frozen=True, kw_only=True)
class WholeFilesInput(Input):
    """The text files of one folder. Each is a row, which also has the file's name as `id`.

    Attributes:
        origins: Where each of its `files` is, for messages.
    """

    unit = "line"
    form = container = "text by file"

    origins: tuple[str, ...]

    @property
    def row_origins(self) -> tuple[str, ...]:
        return self.origins

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        for number, (path, origin) in enumerate(zip(self.files, self.origins, strict=True), 1):
            with TextFile(path, origin, self.reading).open_text() as file:
                text = file.read(self.reading.max_record_bytes + 1)
            self.reading.check_size(len(text), origin)
            advance(len(text))
            yield number, _text_row(text.replace("\r\n", "\n"), id=PurePosixPath(origin).stem)

    def digest(self, memo_dir: Path) -> str:
        """Returns a digest that also covers the names of the files, since the rows hold them."""
        names = [path.name for path in self.files]
        return digest_of([*self.how_it_is_read(), names, file_digest(self.files, memo_dir)])


def _text_row(text: str, **other_columns: str) -> Row | BadRow:
    return {"text": text, **other_columns} if was_utf8(text) else not_utf8()
