"""A model that reads a query and a passage together, as a teacher."""

from collections.abc import Sequence
from itertools import islice

import torch

from ldata import Tokenizer, UserError
from ldata.modeling import load_classifier

_PAIRS_AT_ONCE, _LONGEST = 32, 512


class CrossEncoder:
    def __init__(self, name: str, device: torch.device) -> None:
        self._model = load_classifier(name, "mine.cross_encoder").to(device).eval()
        if (labels := self._model.config.num_labels) > 2:
            raise UserError(f"mine.cross_encoder: {name} has {labels} classes. Choose a model that gives one score.")
        self._tokenizer = Tokenizer(name).pretrained
        self._length = min(self._tokenizer.model_max_length, _LONGEST)

    @torch.no_grad()
    def score(self, rows: Sequence[tuple[str, Sequence[str]]]) -> list[list[float]]:
        """The logit of each query with each of its passages."""
        pairs = [(query, text) for query, texts in rows for text in texts]
        order, scores = (
            sorted(range(len(pairs)), key=lambda index: sum(map(len, pairs[index]))),
            torch.empty(len(pairs)),
        )
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            chosen = order[start : start + _PAIRS_AT_ONCE]
            inputs = self._tokenizer(
                *map(list, zip(*(pairs[index] for index in chosen), strict=True)),
                padding=True,
                truncation=True,
                max_length=self._length,
                split_special_tokens=True,
                return_tensors="pt",
            )
            logits = self._model(**inputs.to(self._model.device)).logits.float().cpu()
            scores[chosen] = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        values = (round(value, 4) for value in scores.tolist())
        return [list(islice(values, len(texts))) for _, texts in rows]
