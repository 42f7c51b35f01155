"""Pools hidden states into embeddings, and reads and writes the method as a sentence-transformers config."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ldata.common.errors import UserError
from ldata.common.files import write_json
from ldata.common.pretrained import Pretrained

POOLING_METHODS = ("cls", "mean", "last_token")
"""The ways in which `pool` makes one vector of a text."""
# sentence-transformers names a method either by a flag that is true, or as the value of "pooling_mode".
_FLAGS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens", "last_token": "pooling_mode_lasttoken"}
_MODE_NAMES = {"cls": "cls", "mean": "mean", "lasttoken": "last_token"}


def pool(hidden: Tensor, lengths: Tensor, method: str) -> Tensor:
    """Returns an embedding for each text, as float32 [texts, width].

    For lengths of 3 and 2, "cls" takes the tokens 0 and 3, and "last_token" takes 2 and 4.

    Args:
        hidden: The hidden states of texts that lie end to end, as [tokens, width].
        lengths: The tokens of each text.
        method: One of `POOLING_METHODS`.
    """
    if method == "mean":  # `unsafe` only leaves out a check of the lengths, which would read them from the device
        return torch.segment_reduce(hidden.float(), "mean", lengths=lengths, unsafe=True)
    ends = lengths.cumsum(dim=0)
    places = ends - lengths if method == "cls" else ends - 1
    return hidden.index_select(0, places).float()


def read_pooling(model_name: str | os.PathLike[str] | Pretrained) -> str | None:
    """Returns the pooling method in a model's sentence-transformers config, or None if it has no such config.

    Raises a `UserError` if the model makes its embedding in a way that `pool` does not reproduce.
    """
    pretrained = Pretrained.of(model_name)
    if pretrained.adapter and (trained_with := read_pooling(pretrained.adapter)):
        return trained_with
    modules = pretrained.read_json("modules.json") or []
    path_by_kind = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if "Pooling" not in path_by_kind:
        return None
    config = pretrained.read_json(f"{path_by_kind['Pooling']}/config.json") or {}
    modes = _pooling_modes(config)
    method_by_mode = _MODE_NAMES | {flag: method for method, flag in _FLAGS.items()}
    extras = sorted(path_by_kind.keys() - {"Transformer", "Pooling", "Normalize"})
    if not config.get("include_prompt", True):
        extras.append("include_prompt=false")
    if len(modes) != 1 or modes[0] not in method_by_mode or extras:
        raise UserError(
            f"{model_name} makes its embedding with {', '.join([*modes, *extras])}, which ldata does not reproduce. "
            "To train its transformer all the same, set model.sentence_pooling_method to one of: "
            f"{', '.join(POOLING_METHODS)}."
        )
    return method_by_mode[modes[0]]


def write_pooling(folder: Path, method: str, width: int, *, normalized: bool, max_length: int, **module: Any) -> None:
    """Writes the files with which sentence-transformers loads the model in `folder` as an embedder.

    Args:
        method: One of `POOLING_METHODS`.
        width: The size of an embedding.
        normalized: Whether embeddings are scaled to a length of 1.
        max_length: The most tokens of a text.
        module: Further entries for `sentence_bert_config.json`.
    """
    path_by_kind = {"Transformer": "", "Pooling": "1_Pooling"}
    if normalized:
        path_by_kind["Normalize"] = "2_Normalize"
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(path_by_kind.items())
    ]
    write_json(folder / "modules.json", listed)
    flags = {flag: name == method for name, flag in _FLAGS.items()}
    write_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": width, **flags})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length, "do_lower_case": False, **module})


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    modes = config.get("pooling_mode")
    if not modes:
        return [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    return [modes] if isinstance(modes, str) else modes
