"""The rows that tokens have in a model's embeddings and head: adding some, and finding those never trained."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ldata.common.errors import UserError, warn
from ldata.common.pretrained import Pretrained
from ldata.modeling.model_configs import embedded_tokens
from ldata.text.loading import vocabulary_of_model
from ldata.text.tokenizer import Tokenizer

_LEAST_FILLED = 0.95  # an embedding matrix is often rounded up a little
# A row counts as untrained if it is this short, or this close to another, relative to an ordinary token's. In
# SmolLM2-135M, the chat tokens lie 0.02 to 0.03 from a reserved row, and after its instruction tuning 0.17 to 0.20.
_NEGLIGIBLE = 0.1
_SAMPLED_ROWS = 2048
_ROWS_AS_LOADED = "ldata_rows_as_loaded"  # an attribute of a model


def fit_vocabulary(model: Any, tokenizer: Tokenizer) -> range:
    """Gives each token of the tokenizer a row in the embeddings and the head, and returns the ids that are new.

    Spare rows are kept. Raises a `UserError` if the tokenizer is longer than the embeddings and another model's.
    """
    rows = embedded_tokens(model)
    needed = len(tokenizer.is_ordinary)
    own_size = needed - len(tokenizer.added_ids)
    if own_size > rows and not _is_made_for(model, tokenizer, rows):
        raise UserError(
            f"The tokenizer has {needed} tokens, but {model.name_or_path} has embeddings for {rows}. "
            "Set data.tokenizer.name to the model's own tokenizer."
        )
    if needed < rows * _LEAST_FILLED and not _is_made_for(model, tokenizer, rows):
        warn(
            f"The tokenizer has {needed} tokens, and {model.name_or_path} has embeddings for {rows}, so it is probably "
            "not the model's own. Remove data.tokenizer.name, or pre-train with model.from_scratch=true."
        )
    grow_vocabulary(model, needed)
    return range(rows, needed)


def grow_vocabulary(model: Any, size: int) -> None:
    """Appends rows to the embeddings and the head until they have that many."""
    rows = embedded_tokens(model)
    if size <= rows:
        return
    vars(model).setdefault(_ROWS_AS_LOADED, rows)
    table = model.resize_token_embeddings(size, mean_resizing=False).weight.data
    # New rows start near the mean, where they disturb a pretrained model least, yet differ enough to be told apart.
    known = table[:rows]
    table[rows:] = known.mean(dim=0) + 0.1 * known.std(dim=0) * torch.randn_like(table[rows:])


def appended_ids(model: Any) -> range:
    """Returns the ids whose rows have been appended since the model was loaded."""
    first = vars(model).get(_ROWS_AS_LOADED)
    return range(0) if first is None else range(first, len(model.get_input_embeddings().weight))


def untied_head(model: Any) -> nn.Linear | None:
    """Returns the model's vocabulary head if it has a matrix of its own."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if isinstance(head, nn.Linear) and head.weight is not model.get_input_embeddings().weight:
        return head
    return None


def center_new_head_rows(model: Any) -> None:
    """Sets the appended rows of an untied head to the mean of the others.

    A new token then has the mean logit. transformers draws rows that give a logit near 0, which may be the highest.
    """
    new = appended_ids(model)
    if new and (head := untied_head(model)):
        head.weight.data[new.start :] = head.weight.data[: new.start].mean(dim=0)


def vocabulary_layers(model: Any) -> list[dict[str, nn.Module]]:
    """Returns the layers that have a row for each token by name, in a group for each matrix.

    That is `[{"embed_tokens": ...}, {"lm_head": ...}]`, or one group for a model that ties the two. The input
    embeddings come first.
    """
    try:
        embeddings = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return []
    if not isinstance(embeddings, nn.Embedding):
        return []
    groups = []
    for first in filter(None, (embeddings, untied_head(model))):
        sharing = [item for item in model.named_modules() if getattr(item[1], "weight", None) is first.weight]
        groups.append(dict(sorted(sharing, key=lambda item: item[1] is not first)))
    return groups


def untrained_ids(model: Any, tokenizer: Tokenizer, candidates: Collection[int]) -> list[int]:
    """Returns those of the special and added tokens among the candidates that pre-training has not given a meaning.

    Such a token's row, in the embeddings or in the head, is next to zero, as in Llama 3. Or it is next to the mean
    row, or to that of another reserved token, so that the model cannot tell the two apart.
    """
    added = tokenizer.pretrained.backend_tokenizer.get_added_tokens_decoder().keys()
    untrained: set[int] = set()
    for group in vocabulary_layers(model):
        layer: Any = next(iter(group.values()))
        matrix = layer.weight.detach()
        spare = range(len(tokenizer.is_ordinary), len(matrix))
        reserved = [*sorted(index for index in added if index < len(matrix)), *spare]
        # The embedding of padding is zero by design, and gets no gradient unless a head shares it.
        is_input_only = not any(isinstance(member, nn.Linear) for member in group.values())
        padding = layer.padding_idx if is_input_only else None
        ids = [index for index in reserved if index in candidates and index != padding]
        ordinary = tokenizer.ordinary_ids[tokenizer.ordinary_ids < len(matrix)]
        if ids and len(ordinary):
            sample = ordinary[:: -(-len(ordinary) // _SAMPLED_ROWS)].tolist()
            untrained.update(_without_meaning(matrix, ids, reserved, sample))
    return sorted(untrained)


def _without_meaning(matrix: Tensor, ids: list[int], reserved: list[int], ordinary: list[int]) -> list[int]:
    rows, others, sample = (matrix[each].to("cpu", torch.float64) for each in (ids, reserved, ordinary))
    mean = sample.mean(dim=0, keepdim=True)
    distances = torch.cdist(rows, torch.cat([others, mean]))
    distances[range(len(ids)), [reserved.index(index) for index in ids]] = torch.inf  # from themselves
    is_tiny = rows.norm(dim=1) < _NEGLIGIBLE * sample.norm(dim=1).median()
    has_twin = distances.amin(dim=1) < _NEGLIGIBLE * (sample - mean).norm(dim=1).median()
    return torch.tensor(ids)[is_tiny | has_twin].tolist()


def ids_of_tokens(option: str, tokens: Sequence[str | int], tokenizer: Tokenizer) -> list[int]:
    """Returns the ids of tokens that a user has given by their spelling or their id."""
    ids = []
    for token in tokens:
        index = token if isinstance(token, int) else tokenizer.pretrained.backend_tokenizer.token_to_id(token)
        if index is None or not 0 <= index < len(tokenizer.is_ordinary):
            raise UserError(f"{option}: {tokenizer} has no token {token!r}. Spell it as the vocabulary does.")
        ids.append(index)
    return ids


def _is_made_for(model: Any, tokenizer: Tokenizer, rows: int) -> bool:
    """Returns whether a tokenizer of another size than the embeddings is the model's own, or an extension of it."""
    vocabulary = tokenizer.pretrained.get_vocab()
    added = tokenizer.pretrained.get_added_vocab()
    only_added_are_beyond = all(token in added for token, index in vocabulary.items() if index >= rows)
    if model.name_or_path == tokenizer.origin.name:  # though the wrong files may have been copied there
        return only_added_are_beyond or rows >= _LEAST_FILLED * len(vocabulary)
    own = vocabulary_of_model(Pretrained.of(model.name_or_path)) if model.name_or_path else None
    if own is None:
        return len(vocabulary) > rows and only_added_are_beyond
    agreeing = sum(vocabulary.get(token) == index for token, index in own.items())
    return agreeing >= _LEAST_FILLED * len(own)  # a chat model's tokenizer often renames reserved tokens
