"""Opens saved and Hub datasets through `datasets`. Its import is slow, so only these functions pay for it."""

import contextlib
import glob
import json
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ldata.common.errors import UserError, first_line
from ldata.common.files import digest_of, write_json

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


def open_hub(name: str, config: str | None, revision: str | None, splits: Sequence[str] = ()) -> dict[str, "Dataset"]:
    """Returns the named splits of a Hub dataset, or by default all. Raises `UserError` if it does not load.

    Only those splits are fetched. If the Hub cannot be reached, the cache serves, but never with another revision.
    """
    import datasets

    try:
        if revision is None and not splits:
            loaded = datasets.load_dataset(name, config, revision=None, keep_in_memory=False)
        else:
            loaded = _HubRequest(name, config, None if revision is None else str(revision), splits).load()
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"data.source.path: {name} is no local file or folder, and does not load as a Hub dataset "
            f"({first_line(error)}). Check the spelling; data/source=hub takes a config and a revision."
        ) from error
    return {str(split): dataset for split, dataset in loaded.items()}


class _HubRequest:
    """Loads one revision of a Hub dataset, or some of its splits, and notes the files that hold the result.

    Without the Hub, `datasets` takes whichever revision it has prepared last, and passes over a choice of splits. The
    note finds the right files then. It lies in the cache of `datasets`, so that a copy of that cache has it too.
    """

    def __init__(self, name: str, config: str | None, revision: str | None, splits: Sequence[str]) -> None:
        import datasets

        self._name = name
        self._config = config
        self._revision = revision
        self._splits = splits
        self._cache = Path(datasets.config.HF_DATASETS_CACHE).expanduser()
        self._note = self._cache / "ldata" / f"{digest_of([name, config, revision, sorted(splits)])}.json"

    def load(self) -> Mapping[str, "Dataset"]:
        """Returns the splits by name."""
        import datasets

        try:
            builder = datasets.load_dataset_builder(self._name, self._config, revision=self._revision)
        except (ConnectionError, ValueError):  # there is no Hub, and no whole copy in the cache
            if not Path(self._name).exists() and (noted := self._reopen()):
                return noted
            raise
        if builder.name == "cache":  # which is how `datasets` goes on without the Hub
            if noted := self._reopen():
                return noted
            self._check_commit(builder.hash)
            self._check_splits(builder.info.splits)
            return self._prepare(builder)
        self._check_splits(builder.config.data_files)
        loaded = self._prepare(self._for_named_splits(builder))
        with contextlib.suppress(OSError):  # a read-only cache serves all the same
            files = {
                split: [os.path.relpath(file, self._cache) for file in files_of(loaded[split])] for split in loaded
            }
            write_json(self._note, files)
        return loaded

    def _for_named_splits(self, builder: Any) -> Any:
        """Returns a builder that fetches no other splits. `load_dataset(split=...)` would fetch all of them."""
        import datasets

        files = builder.config.data_files
        if not self._splits or set(self._splits) == set(files) or Path(builder.cache_dir).exists():
            return builder
        return datasets.load_dataset_builder(
            self._name,
            self._config,
            revision=self._revision,
            data_files={split: list(map(glob.escape, files[split])) for split in self._splits},
            features=builder.info.features,  # the types on the dataset's card, which `data_files` would set aside
        )

    def _prepare(self, builder: Any) -> dict[str, "Dataset"]:
        builder.download_and_prepare()
        return {split: builder.as_dataset(split) for split in self._splits or builder.info.splits}

    def _reopen(self) -> dict[str, "Dataset"] | None:
        """Returns what this request loaded last, or None if it never has, or if those files are gone."""
        from datasets import Dataset, concatenate_datasets

        try:
            return {
                split: concatenate_datasets([Dataset.from_file(str(self._cache / file)) for file in files])
                for split, files in json.loads(self._note.read_bytes()).items()
            }
        except (OSError, ValueError):
            return None

    def _check_commit(self, cached_commit: str) -> None:
        from huggingface_hub import try_to_load_from_cache

        if self._revision is None or cached_commit == self._revision:
            return
        # The Hub's own cache knows a branch's or a tag's commit, and has the dataset's card in a folder of that name.
        card = try_to_load_from_cache(self._name, "README.md", revision=self._revision, repo_type="dataset")
        if not isinstance(card, str) or Path(card).parent.name != cached_commit:
            raise UserError(
                f"data.source.revision={self._revision}: the Hub cannot be reached, and the cache has only another "
                f"commit of {self._name} to offer ({cached_commit}). Run once where the Hub can be reached."
            )

    def _check_splits(self, available: Collection[str]) -> None:
        for split in self._splits:
            if split not in available:
                names = ", ".join(map(str, available))
                raise UserError(f"data.source.splits: {self._name} has no {split!r}. Choose from: {names}.")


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
