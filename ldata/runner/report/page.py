"""Renders a preview as one HTML file, which runs no scripts and makes no requests."""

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
    """Returns the HTML for what `build_preview` has made."""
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
    """Returns a data URL with a PNG of a boolean matrix, one pixel for each entry, dark where it is true."""
    height, width = matrix.shape
    header = struct.pack(">II5B", width, height, 1, 0, 0, 0, 0)  # one bit a pixel, greyscale, not interlaced
    lines = np.pad(np.packbits(~matrix, axis=1), ((0, 0), (1, 0)))  # each starts with its filter type
    png = b"\x89PNG\r\n\x1a\n"
    png += _png_chunk(b"IHDR", header)
    png += _png_chunk(b"IDAT", zlib.compress(lines.tobytes()))
    png += _png_chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _png_chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
