"""Pools hidden states into embeddings, and reads and writes the method as a sentence-transformers config."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ldata.common.errors import UserError
from ldata.common.files import write_json
from ldata.common.pretrained import Pretrained
from ldata.modeling.dense_layers import Dense


class _Names(NamedTuple):
    """sentence-transformers names a method either as the value of "pooling_mode", or by a flag that is true."""

    mode: str
    flag: str


# In the order in which sentence-transformers joins the methods whose flags are true.
_NAMES = {
    "cls": _Names("cls", "pooling_mode_cls_token"),
    "max": _Names("max", "pooling_mode_max_tokens"),
    "mean": _Names("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len": _Names("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "weighted_mean": _Names("weightedmean", "pooling_mode_weightedmean_tokens"),
    "last_token": _Names("lasttoken", "pooling_mode_lasttoken"),
}
POOLING_METHODS = ("cls", "mean", "last_token", "max", "mean_sqrt_len", "weighted_mean")
"""The ways in which `pool` makes one vector of a text."""


def pool(hidden: Tensor, lengths: Tensor, method: str, first_positions: Tensor | None = None) -> Tensor:
    """Returns an embedding for each text, as float32 [texts, width].

    For lengths of 3 and 2, "cls" takes the tokens 0 and 3, and "last_token" takes 2 and 4. "mean_sqrt_len" divides the
    sum by the root of the length, and "weighted_mean" weights a text's tokens by 1, 2, 3 and so on.

    Args:
        hidden: The hidden states of texts that lie end to end, as [tokens, width].
        lengths: The tokens of each text.
        method: One of `POOLING_METHODS`, or several whose results are concatenated, as in "cls+mean".
        first_positions: If the start of each text has been removed from `hidden`, the number of those tokens. The
            weights of "weighted_mean" count on from there.
    """
    return torch.cat([_pool_by(each, hidden, lengths, first_positions) for each in method.split("+")], dim=1)


def _pool_by(method: str, hidden: Tensor, lengths: Tensor, first_positions: Tensor | None) -> Tensor:
    def reduce(values: Tensor, reduction: str) -> Tensor:
        # `unsafe` only leaves out a check of the lengths, which would read them from the device.
        return torch.segment_reduce(values.float(), reduction, lengths=lengths, unsafe=True)

    if method == "mean":
        return reduce(hidden, "mean")
    if method == "mean_sqrt_len":
        return reduce(hidden, "sum") / lengths.sqrt()[:, None]
    ends = lengths.cumsum(dim=0)
    starts = ends - lengths
    if method in ("cls", "last_token"):
        return hidden.index_select(0, starts if method == "cls" else ends - 1).float()

    # Any tokens after the last text count as one more text, which is left out of the result.
    tokens = torch.arange(len(hidden), device=hidden.device)
    text_of_token = torch.searchsorted(ends, tokens, right=True)
    if method == "max":  # segment_reduce would give a negative gradient in full to each of several equal values
        lowest = torch.full((len(lengths) + 1, hidden.shape[1]), -torch.inf, device=hidden.device)
        return lowest.scatter_reduce(0, text_of_token[:, None].expand_as(hidden), hidden.float(), "amax")[:-1]
    if first_positions is not None:
        starts = starts - first_positions
    weights = (tokens - nn.functional.pad(starts, (0, 1))[text_of_token] + 1).float()[:, None]
    return reduce(hidden * weights, "sum") / reduce(weights, "sum")


def read_pooling(model_name: str | os.PathLike[str] | Pretrained, *, whole_model: bool = False) -> str | None:
    """Returns the pooling method in a model's sentence-transformers config, or None if it has no such config.

    Raises a `UserError` if the model makes its embedding in a way that `pool` does not reproduce.

    Args:
        whole_model: Whether the caller applies any Dense layers, and leaves prompts out of the pooling if need be.
    """
    source, modules = read_modules(model_name)
    if not modules:
        return None
    config = source.read_json(f"{dict(modules)['Pooling']}/config.json") or {}
    modes = _pooling_modes(config)
    method_by_mode = {names.mode: method for method, names in _NAMES.items()}
    kinds = [kind for kind, _ in modules if kind != "Transformer"]
    if kinds[-1] == "Normalize":
        kinds.pop()
    dense_layers = ["Dense"] * kinds.count("Dense") if whole_model else []
    unknown = [mode for mode in modes if mode not in method_by_mode]
    if kinds != ["Pooling", *dense_layers]:
        unknown.append(f"the modules {', '.join(kind for kind, _ in modules)}")
    if not whole_model and not config.get("include_prompt", True):
        unknown.append("include_prompt=false")
    if unknown:
        raise UserError(
            f"{model_name} makes its embedding with {' and '.join(unknown)}, which ldata does not reproduce. "
            "To train its transformer all the same, set model.sentence_pooling_method to one of: "
            f"{', '.join(POOLING_METHODS)}."
        )
    return "+".join(method_by_mode[mode] for mode in modes)


def count_dense_layers(model_name: str | os.PathLike[str] | Pretrained) -> int:
    """Returns how many Dense modules a model's sentence-transformers config lists."""
    return sum(kind == "Dense" for kind, _ in read_modules(model_name)[1])


def read_dense_layers(model_name: str | os.PathLike[str] | Pretrained, width: int) -> nn.Sequential:
    """Returns the Dense modules of a sentence-transformers model, of which the first takes embeddings of that width."""
    source, modules = read_modules(model_name)
    layers = nn.Sequential()
    for kind, path in modules:
        if kind == "Dense":
            layer = Dense.read(source, path, width)
            layers.append(layer)
            width = layer.linear.out_features
    return layers


def write_pooling(
    folder: Path,
    method: str,
    width: int,
    *,
    normalized: bool,
    max_length: int,
    dense_layers: Iterable[Any] = (),
    include_prompt: bool = True,
    **module: Any,
) -> None:
    """Writes the files with which sentence-transformers loads the model in `folder` as an embedder.

    Args:
        method: As for `pool`.
        width: The size of a hidden state.
        normalized: Whether embeddings are scaled to a length of 1.
        max_length: The most tokens of a text.
        dense_layers: As `read_dense_layers` returns them.
        include_prompt: Whether a prompt's tokens are pooled with the text's.
        module: Further entries for `sentence_bert_config.json`.
    """
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    for layer in dense_layers:
        path = f"{len(modules)}_Dense"
        layer.write(folder / path)
        modules.append(("Dense", path))
    if normalized:
        modules.append(("Normalize", f"{len(modules)}_Normalize"))
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    pooling = {"word_embedding_dimension": width, **_pooling_config(method)}
    if not include_prompt:
        pooling["include_prompt"] = False
    write_json(folder / "1_Pooling" / "config.json", pooling)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length, "do_lower_case": False, **module})


def read_modules(model_name: str | os.PathLike[str] | Pretrained) -> tuple[Pretrained, list[tuple[str, str]]]:
    """Returns where a model's sentence-transformers config lies, and the kind and path of each module that it lists.

    That is with its adapter, if it has one with a pooling. A model without a pooling has no modules.
    """
    pretrained = Pretrained.of(model_name)
    for source in filter(None, (pretrained.adapter, pretrained)):
        listed = source.read_json("modules.json") or []
        modules = [(module["type"].rpartition(".")[2], module["path"]) for module in listed]
        if "Pooling" in dict(modules):
            return source, modules
    return pretrained, []


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    modes = config.get("pooling_mode")
    if modes:
        return [modes] if isinstance(modes, str) else modes
    flags = [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    if not flags:
        return ["no pooling mode"]  # which `read_pooling` refuses in these words
    mode_by_flag = {names.flag: names.mode for names in _NAMES.values()}
    known = [mode for flag, mode in mode_by_flag.items() if flag in flags]
    unknown = [flag for flag in flags if flag not in mode_by_flag]
    return known + unknown


def _pooling_config(method: str) -> dict[str, Any]:
    """Returns flags, which every version of sentence-transformers reads, unless they would give another order."""
    methods = method.split("+")
    if methods == [name for name in _NAMES if name in methods]:
        return {names.flag: name in methods for name, names in _NAMES.items()}
    return {"pooling_mode": [_NAMES[name].mode for name in methods]}
