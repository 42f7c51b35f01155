"""The teacher for mining: a model that reads a query and a passage together."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from ldata import Pretrained, Tokenizer, UserError
from ldata.common import blocks, digest_of
from ldata.modeling import load_classifier
from ldata.recipes.embed_same_task.model_digests import model_digest

_PAIRS_AT_ONCE = 32
_MOST_TOKENS = 512  # in a pair


class CrossEncoder:
    """Scores pairs of a query and a passage with a sequence classifier of one or two classes."""

    def __init__(self, setting: str | Mapping[str, Any], device: torch.device) -> None:
        name = Pretrained.of(setting, "mine.cross_encoder")
        self._model = load_classifier(name, "mine.cross_encoder").to(device).eval()
        labels = self._model.config.num_labels
        if labels > 2:
            raise UserError(f"mine.cross_encoder: {name} has {labels} classes. Choose a model that gives one score.")
        self._tokenizer = Tokenizer(
            name.name,
            revision=name.revision,
            trust_remote_code=name.trust_remote_code,
            from_pretrained=name.location_arguments(),
        ).pretrained
        self._max_length = min(self._tokenizer.model_max_length, _MOST_TOKENS)
        # Taken now, since each call leaves its padding and truncation in the backend.
        self._tokenizer_digest = digest_of(self._tokenizer.backend_tokenizer.to_str())

    def digest(self) -> str:
        """Returns a hash that differs for teachers that give different scores."""
        sides = [self._tokenizer.truncation_side, self._tokenizer.padding_side]
        return digest_of([model_digest(self._model), self._tokenizer_digest, sides, self._max_length])

    @torch.no_grad()
    def score(self, rows: Sequence[tuple[str, Sequence[str]]]) -> list[list[float]]:
        """Returns for each (query, passages) the logit of the query with each passage, rounded to four decimals."""
        pairs = [(query, passage) for query, passages in rows for passage in passages]
        shortest_first = sorted(range(len(pairs)), key=lambda index: sum(map(len, pairs[index])))  # for less padding
        scores = torch.empty(len(pairs))
        for block in blocks(len(pairs), _PAIRS_AT_ONCE):
            indices = shortest_first[block]
            scores[indices] = self._logits([pairs[index] for index in indices])
        rounded = (round(score, 4) for score in scores.tolist())
        return [list(islice(rounded, len(passages))) for _, passages in rows]

    def _logits(self, pairs: Sequence[tuple[str, str]]) -> torch.Tensor:
        inputs = self._tokenizer(
            [query for query, _ in pairs],
            [passage for _, passage in pairs],
            padding=True,
            truncation=True,
            max_length=self._max_length,
            split_special_tokens=True,
            return_tensors="pt",
        )
        logits = self._model(**inputs.to(self._model.device)).logits.float().cpu()
        if logits.shape[1] == 1:
            return logits[:, 0]
        return logits[:, 1] - logits[:, 0]  # the log-odds of the second class
