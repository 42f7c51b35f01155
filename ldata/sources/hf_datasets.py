"""Saved and Hub datasets, opened through `datasets`. Its import is slow, so only these functions pay for it."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ldata.common.errors import UserError, first_line

if TYPE_CHECKING:
    from datasets import Dataset


def open_saved(path: Path) -> dict[str, "Dataset"]:
    """The splits of a `save_to_disk` folder by name; a single dataset has the name ""."""
    import datasets

    try:
        loaded = datasets.load_from_disk(str(path), keep_in_memory=False)
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise UserError(f"{path} does not open as a saved dataset ({first_line(error)}). Save it again.") from error
    return {str(name): part for name, part in loaded.items()} if isinstance(loaded, dict) else {"": loaded}


def open_hub(name: str, config: str | None, revision: str | None) -> dict[str, "Dataset"]:
    import datasets

    try:
        loaded = datasets.load_dataset(name, config, revision=revision, keep_in_memory=False)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"data.source.path: {name} is no local file or folder, and does not load as a Hub dataset "
            f"({first_line(error)}). Check the spelling; data/source=hub takes a config and a revision."
        ) from error
    return {str(split): part for split, part in loaded.items()}


def given_splits(value: object) -> dict[str, "Dataset"] | None:
    """The splits of a loaded `Dataset` or `DatasetDict`; None for anything else."""
    datasets = sys.modules.get("datasets")  # whoever has one has imported it
    if datasets and isinstance(value, datasets.Dataset):
        return {"": value}
    return dict(value) if datasets and isinstance(value, datasets.DatasetDict) else None


def files_of(dataset: "Dataset") -> tuple[Path, ...]:
    return tuple(Path(entry["filename"]) for entry in dataset.cache_files)
