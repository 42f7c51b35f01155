"""`python -m ldata.preview +data=NAME [step=N] [format=text|json|html]` shows the data as training will see it."""

import io
import json
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ldata import cli
from ldata.config import build
from ldata.errors import DataWarning, UserError, check_choice, check_int
from ldata.printable import UNPRINTABLE
from ldata.report.page import render_page
from ldata.report.terminal import print_preview


def main(config: DictConfig) -> None:
    # They import torch, which --help and a mistyped key need not wait for.
    from ldata.report.preview import build_preview
    from ldata.training.checkpoints import check_data_of_run

    check_choice("format", config.format, ("text", "json", "html"))
    check_int("step", config.step, 0, optional=True)
    check_int("rows", config.rows, optional=True)
    data = build(config, "data")
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # the preview holds them
        preview = build_preview(data, split=config.split, step=config.step, rows=config.rows)
    if config.output_dir is not None:
        check_data_of_run(Path(config.output_dir).expanduser(), data)

    output = config.output or ("preview.html" if config.format == "html" and sys.stdout.isatty() else None)
    file = sys.stdout if output is None else io.StringIO()
    if config.format == "text":
        print_preview(preview, file)
    else:
        print(render_page(preview) if config.format == "html" else _as_json(preview), file=file)
    if output is not None and isinstance(file, io.StringIO):
        try:
            Path(output).expanduser().write_text(file.getvalue(), encoding="utf-8")
        except OSError as error:
            raise UserError(f"output: cannot write {output} ({error.strerror}). Choose another file.") from error
        print(f"The preview is in {output}")


def _as_json(preview: Mapping[str, Any]) -> str:
    def as_lines(matrix: Any) -> list[str]:
        return [(line + ord("0")).astype("u1").tobytes().decode() for line in matrix]

    text = json.dumps(preview, ensure_ascii=False, default=as_lines)
    return UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


if __name__ == "__main__":
    cli.run(main, root="preview", run_from="output_dir")
