"""Which hidden states make the embedding, read from and written as a sentence-transformers config."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ldata.common.errors import UserError
from ldata.common.files import write_json

POOLING_METHODS = ("cls", "mean", "last_token")
_FLAGS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens", "last_token": "pooling_mode_lasttoken"}
_MODE_NAMES = {"cls": "cls", "mean": "mean", "lasttoken": "last_token"}


def pool(hidden: Tensor, lengths: Tensor, method: str) -> Tensor:
    """[texts, width] from the [tokens, width] of texts that lie end to end."""
    if method == "mean":  # `unsafe` only leaves out a check of the lengths, which would read them from the device
        return torch.segment_reduce(hidden.float(), "mean", lengths=lengths, unsafe=True)
    ends = lengths.cumsum(dim=0)
    return hidden.index_select(0, ends - lengths if method == "cls" else ends - 1).float()


def read_pooling(model_name: str) -> str | None:
    """The method in the model's own sentence-transformers config, if it has one."""
    modules = _read_json(model_name, "modules.json") or []
    kinds = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if "Pooling" not in kinds:
        return None
    config = _read_json(model_name, f"{kinds['Pooling']}/config.json") or {}
    modes = config.get("pooling_mode") or [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = [modes] if isinstance(modes, str) else modes
    known = _MODE_NAMES | {flag: method for method, flag in _FLAGS.items()}
    extras = sorted(kinds.keys() - {"Transformer", "Pooling", "Normalize"})
    if not config.get("include_prompt", True):
        extras.append("include_prompt=false")
    if len(modes) != 1 or modes[0] not in known or extras:
        raise UserError(
            f"{model_name} makes its embedding with {', '.join([*modes, *extras])}, which ldata does not reproduce. "
            "To train its transformer all the same, set model.sentence_pooling_method to one of: "
            f"{', '.join(POOLING_METHODS)}."
        )
    return known[modes[0]]


def write_pooling(folder: Path, method: str, width: int, *, normalized: bool, max_length: int, **module: Any) -> None:
    modules = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalized else {})
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(modules.items())
    ]
    write_json(folder / "modules.json", listed)
    flags = {flag: name == method for name, flag in _FLAGS.items()}
    write_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": width, **flags})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length, "do_lower_case": False, **module})


def _read_json(model_name: str, file: str) -> Any:
    from transformers.utils import cached_file

    path = cached_file(
        model_name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return json.loads(Path(path).read_bytes()) if path else None
