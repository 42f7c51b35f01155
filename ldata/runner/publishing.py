"""Writes an export's model card, and pushes the export to the Hugging Face Hub."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import HfApi, ModelCardData
from omegaconf import DictConfig

from ldata.common.errors import UserError, first_line
from ldata.common.files import write_whole
from ldata.runner.trackers import settings_of

log = logging.getLogger(__name__)

_MARK = "<!-- Written by ldata. -->"
_SETTINGS = ("seed", "data", "model", "optimizer", "trainer")
_PLACES = {"data": "cache_dir", "model": "samples_dir", "trainer": "default_root_dir"}  # which decide no result
_MOST_TASKS = 100


def write_card(
    folder: Path, config: DictConfig, report: Mapping[str, Any] | None = None, metrics: Path | None = None
) -> None:
    """Writes `README.md`, unless the objective's `export` has written one of its own.

    Args:
        report: The data module's, if the data is at hand.
        metrics: The run's `metrics.json`, once the exported weights are measured.
    """
    path = folder / "README.md"
    if path.exists() and _MARK.encode() not in path.read_bytes():
        return
    all_settings = settings_of(config)
    settings = {key: all_settings[key] for key in _SETTINGS if key in all_settings}
    for group, option in _PLACES.items():
        settings.get(group, {}).pop(option, None)
    base = str(settings["model"].get("name"))
    is_folder = Path(base).expanduser().exists()
    header = ModelCardData(
        library_name="sentence-transformers" if (folder / "modules.json").exists() else "transformers",
        base_model=None if is_folder or settings["model"].get("from_scratch") else base,
        tags=["ldata"],
    )
    recipe = settings["data"]["_target_"].rpartition(".")[2]
    parts = [f"---\n{header.to_yaml()}\n---", _MARK, f"# {Path(base).name}, trained with ldata's `{recipe}`"]
    if report:
        parts += ["## Data", _data_section(report)]
    if metrics:
        figures = json.loads(metrics.read_bytes())
        parts += ["## Metrics", _table(["metric", "value"], [[name, value] for name, value in figures.items()])]
    parts += ["## Settings", f"````yaml\n{yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)}````"]
    write_whole(path, ("\n\n".join(parts) + "\n").encode())


def open_repository(config: DictConfig) -> None:
    """Makes the repository `push_to_hub`, if it is asked for and new. A missing right thus shows before step 0."""
    if repository := config.get("push_to_hub"):
        with _hub_errors(repository, "Give ORGANISATION/NAME, and set HF_TOKEN to a token that may write there."):
            HfApi().create_repo(repository, private=True, exist_ok=True)


def push(folder: Path, config: DictConfig) -> None:
    """Uploads the export in one commit, if `push_to_hub` asks for it."""
    if repository := config.get("push_to_hub"):
        with _hub_errors(repository, f"The export is whole. Upload it with: hf upload {repository} {folder}"):
            api = HfApi()
            full_name = api.create_repo(repository, private=True, exist_ok=True).repo_id
            # An earlier model's files of other names would be loaded in place of these.
            earlier_weights = ["model*.safetensors", "model.safetensors.index.json"]
            api.upload_folder(repo_id=full_name, folder_path=folder, delete_patterns=earlier_weights)
        log.info("The export is pushed to %s", full_name)


@contextmanager
def _hub_errors(repository: Any, fix: str) -> Iterator[None]:
    if not isinstance(repository, str):
        raise UserError(f"push_to_hub is {repository!r}. Set it to a repository on the Hub, such as my-lab/my-model.")
    try:
        yield
    except Exception as error:  # the Hub's client, its HTTP library and Xet each have errors of their own
        raise UserError(f"push_to_hub: {repository} cannot be written to ({first_line(error)}). {fix}") from error


def _data_section(report: Mapping[str, Any]) -> str:
    rows = ", ".join(f"{count:,} {split}" for split, count in report["rows"].items())
    dropped = sum(report["rows_dropped"].values())
    tasks = list(report["tasks"].items())
    lines = [[name, *(task["rows"].get(split, 0) for split in report["rows"])] for name, task in tasks[:_MOST_TASKS]]
    more = f"\n\nThere are {len(tasks) - _MOST_TASKS:,} more tasks." if len(tasks) > _MOST_TASKS else ""
    table = _table(["task", *report["rows"]], lines)
    return f"{report['rows_read']:,} rows were read: {rows}, {dropped:,} dropped.\n\n{table}{more}"


def _table(headings: list[str], lines: list[list[Any]]) -> str:
    rows = [headings, ["---"] * len(headings), *lines]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |" for row in rows)
