"""Opens saved and Hub datasets through `datasets`. Its import is slow, so only these functions pay for it."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ldata.common.errors import UserError, first_line

if TYPE_CHECKING:
    from datasets import Dataset


def open_saved(path: Path) -> dict[str, "Dataset"]:
    """Returns the splits of a `save_to_disk` folder by name. A single dataset has the name ""."""
    import datasets

    try:
        loaded = datasets.load_from_disk(str(path), keep_in_memory=False)
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise UserError(f"{path} does not open as a saved dataset ({first_line(error)}). Save it again.") from error
    if isinstance(loaded, dict):
        return {str(split): dataset for split, dataset in loaded.items()}
    return {"": loaded}


def open_hub(name: str, config: str | None, revision: str | None) -> dict[str, "Dataset"]:
    """Returns the splits of a Hub dataset by name. Raises `UserError` if it does not load."""
    import datasets

    try:
        loaded = datasets.load_dataset(name, config, revision=revision, keep_in_memory=False)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"data.source.path: {name} is no local file or folder, and does not load as a Hub dataset "
            f"({first_line(error)}). Check the spelling; data/source=hub takes a config and a revision."
        ) from error
    return {str(split): dataset for split, dataset in loaded.items()}


def loaded_splits(value: object) -> dict[str, "Dataset"] | None:
    """Returns the splits of a `DatasetDict` by name, a `Dataset` under the name "", and None for anything else."""
    datasets = sys.modules.get("datasets")  # whoever has a dataset has imported it
    if datasets is None:
        return None
    if isinstance(value, datasets.Dataset):
        return {"": value}
    if isinstance(value, datasets.DatasetDict):
        return dict(value)
    return None


def files_of(dataset: "Dataset") -> tuple[Path, ...]:
    """Returns the Arrow files that hold a dataset. There are none for one that is only in memory."""
    return tuple(Path(entry["filename"]) for entry in dataset.cache_files)
