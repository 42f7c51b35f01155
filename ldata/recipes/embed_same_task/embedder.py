"""An exported embedder: how it is written, and how it embeds new text."""

import copy
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from ldata.errors import UserError, warn
from ldata.ragged import Ragged
from ldata.recipes.embed_same_task.encoder import Encoder, arrange, micro_batches
from ldata.recipes.embed_same_task.template import Renderer, Template, TextFormat
from ldata.text.padding import pad
from ldata.text.tokenizer import Tokenizer
from ldata.training.exports import read_settings, write_settings
from ldata.training.pooling import write_pooling

_RECIPE = "embed_same_task"
_TEXTS_AT_ONCE = 64


@dataclass(frozen=True, eq=False, repr=False)
class Embedder:
    """Embeds text with the template, lengths and pooling that the model was trained with. Get one from `load`.

    Attributes:
        prompts: For each task that it was trained on, the instruction of the task's first row, or None.
    """

    _encoder: Encoder
    _renderer: Renderer
    _query_max_len: int
    _passage_max_len: int
    prompts: dict[str, str | None]

    @classmethod
    def load(cls, folder: str | os.PathLike[str], device: str | torch.device = "cpu") -> "Embedder":
        """Opens the `export` folder of a run."""
        settings = read_settings(Path(folder).expanduser(), _RECIPE)
        encoder = Encoder(folder, settings["sentence_pooling_method"], settings["normalized"]).to(device).eval()
        renderer = Renderer(Template(**settings["template"]), Tokenizer(folder))
        return cls(encoder, renderer, settings["query_max_len"], settings["passage_max_len"], settings["prompts"])

    def embed_queries(self, texts: Sequence[str], prompt: str | None = None) -> Tensor:
        """[texts, width]. `prompt` is what the rows of the task had. Also right for passages of sts and clustering."""
        instruction = self._renderer.template.instruction(prompt)
        if instruction is None and all(self.prompts.values()):
            warn("The model was trained with instructions, and these queries have none. Pass one of `prompts`.")
        return self._embed(texts, self._renderer.query, instruction, self._query_max_len)

    def embed_passages(self, texts: Sequence[str]) -> Tensor:
        instruction = self._renderer.template.passage_instruction_for_retrieval
        return self._embed(texts, self._renderer.passage, instruction, self._passage_max_len)

    @torch.no_grad()
    def _embed(self, texts: Sequence[str], form: TextFormat, instruction: str | None, max_len: int) -> Tensor:
        if isinstance(texts, str):
            raise UserError("The texts to embed are one string. Pass a list of strings.")
        embeddings = [torch.empty(0, self._encoder.width)]
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            rendered = [form.render(instruction, text) for text in texts[start : start + _TEXTS_AT_ONCE]]
            ids = self._renderer.tokenizer.encode(rendered)
            has_ending = np.full(len(ids), instruction is not None)
            embeddings.append(self._embed_ids(self._renderer.finish(ids, max_len, form.ending, has_ending)))
        return torch.cat(embeddings)

    def _embed_ids(self, ids: Ragged) -> Tensor:
        device = self._encoder.model.device
        inputs: Any = {
            name: torch.as_tensor(x, device=device) for name, x in pad(ids, self._renderer.tokenizer.pad_id).items()
        }
        parts = micro_batches(inputs, torch.ones(len(ids), dtype=torch.bool, device=device))
        return arrange(parts, [self._encoder(part) for part in parts], len(ids)).cpu()

    def _save(self, folder: Path) -> None:
        """All but the model's weights."""
        encoder, longest = self._encoder, max(self._query_max_len, self._passage_max_len)
        self._framing_tokenizer().save_pretrained(folder)
        write_pooling(folder, encoder.pooling, encoder.width, normalized=encoder.normalized, max_length=longest)
        settings = {
            "template": asdict(self._renderer.template),
            "prompts": self.prompts,
            "query_max_len": self._query_max_len,
            "passage_max_len": self._passage_max_len,
            "sentence_pooling_method": encoder.pooling,
            "normalized": encoder.normalized,
        }
        write_settings(folder, _RECIPE, settings)

    def _framing_tokenizer(self) -> Any:
        """A tokenizer that itself appends the end-of-text token that training appended, for use without ldata."""
        tokenizer: Any = copy.deepcopy(self._renderer.tokenizer.pretrained)
        tokenizer.padding_side = "right"
        opening, closing = (ids.tolist() for ids in self._renderer.frame)
        if closing != self._renderer.tokenizer.frame[1].tolist():
            before, after = map(tokenizer.convert_ids_to_tokens, (opening, closing))
            tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
                single=[*before, "$A", *after],
                pair=[*before, "$A", *after, "$B", *after],
                special_tokens=list(dict(zip(before + after, opening + closing, strict=True)).items()),
            )
        return tokenizer
