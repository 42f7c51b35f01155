"""A preview as one HTML file, without scripts and without requests."""

import base64
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import jinja2
import numpy as np

from ldata.common.printable import printable
from ldata.common.ragged import Array
from ldata.runner.report import tables


def render_page(preview: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ldata.runner.report", ""),
        autoescape=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(preview=preview, tables=tables, picture=_picture)


def _picture(matrix: Array) -> str:
    """As a PNG in a URL, dark where it is true."""

    def chunk(kind: bytes, content: bytes) -> bytes:
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    lines = np.pad(np.packbits(~matrix, axis=1), ((0, 0), (1, 0)))  # each starts with its filter type
    header = struct.pack(">II5B", matrix.shape[1], matrix.shape[0], 1, 0, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines.tobytes())) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()
