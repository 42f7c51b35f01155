"""`python -m ldata.preview +data=NAME [step=N] [format=text|json|html]` shows the data as training will see it."""

import contextlib
import io
import json
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from omegaconf import DictConfig

from ldata.common.errors import DataWarning, UserError, check_choice, check_int
from ldata.common.printable import UNPRINTABLE
from ldata.common.split_names import SPLITS
from ldata.runner import cli
from ldata.runner.config import build
from ldata.runner.report.page import render_page
from ldata.runner.report.terminal import print_preview


def main(config: DictConfig) -> None:
    # They import torch, which --help and a mistyped key need not wait for.
    from ldata.runner.checkpoints import check_data_of_run
    from ldata.runner.report.preview import build_preview

    output = None if config.output is None else Path(str(config.output)).expanduser()
    form = config.format or {".html": "html", ".json": "json"}.get(output.suffix if output else "", "text")
    check_choice("format", form, ("text", "json", "html"))
    check_choice("split", config.split, SPLITS)
    check_int("step", config.step, 0, optional=True)
    check_int("rows", config.rows, optional=True)
    data = build(config, "data")
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # the preview holds them
        preview = build_preview(data, split=config.split, step=config.step, rows=config.rows)
    if config.output_dir is not None:
        check_data_of_run(Path(str(config.output_dir)).expanduser(), data)

    if output is None and form == "html" and sys.stdout.isatty():
        output = Path("preview.html")
    if output is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding=None if form == "text" else "utf-8", errors="backslashreplace")
        with contextlib.suppress(BrokenPipeError):  # its reader has seen enough
            _write(preview, form, sys.stdout)
        return
    try:
        with output.open("w", encoding="utf-8") as file:
            _write(preview, form, file)
    except OSError as error:
        raise UserError(f"output: cannot write {output} ({error.strerror}). Choose another file.") from error
    print(f"The preview is in {output}")


def _write(preview: Mapping[str, Any], form: str, file: IO[str]) -> None:
    if form == "text":
        print_preview(preview, file)
    else:
        print(render_page(preview) if form == "html" else _as_json(preview), file=file, flush=True)


def _as_json(preview: Mapping[str, Any]) -> str:
    def as_lines(matrix: Any) -> list[str]:
        return [(line + ord("0")).astype("u1").tobytes().decode() for line in matrix]

    text = json.dumps(preview, ensure_ascii=False, default=as_lines)
    return UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


if __name__ == "__main__":
    cli.run(main, root="preview", run_from="output_dir")
