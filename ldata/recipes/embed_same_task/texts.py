"""Texts that are in no store, as the ids that training would give them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ldata import Ragged, UserError
from ldata.common import blocks, warn
from ldata.recipes.embed_same_task.collator import ContrastiveCollator
from ldata.recipes.embed_same_task.template import Renderer, TextFormat

_TEXTS_AT_ONCE = 4096


@dataclass(frozen=True)
class TextEncoder:
    renderer: Renderer
    lengths: ContrastiveCollator

    def queries(
        self, texts: Sequence[str], prompts: Iterable[str | None], examples: Sequence[tuple[str, str]] = ()
    ) -> Ragged:
        """`examples` are (query, response) pairs. They go under the first text's instruction."""
        renderer, instructions = self.renderer, list(map(self.renderer.template.instruction, prompts))
        ids = self._ids(texts, renderer.query, instructions)
        if examples:
            if None in instructions:
                raise UserError("In-context examples need an instruction. Give a prompt, with data.use_prompts on.")
            asked = self._ids([query for query, _ in examples], renderer.query, instructions[:1] * len(examples))
            answers = renderer.tokenizer.encode([renderer.response(text) for _, text in examples])
            plain, ids = ids, self.lengths.after_examples(ids, asked, answers, renderer)
            if (ids.lengths == plain.lengths).all():
                warn("No in-context example fits before any query. Raise data.collator.query_max_len.")
        has_ending = np.array([instruction is not None for instruction in instructions])
        return renderer.finish(ids, self.lengths.query_max_len, renderer.query.ending, has_ending)

    def passages(self, texts: Sequence[str]) -> Ragged:
        form, instruction = self.renderer.passage, self.renderer.template.passage_instruction_for_retrieval
        ids, has_ending = (
            self._ids(texts, form, [instruction] * len(texts)),
            np.full(len(texts), instruction is not None),
        )
        return self.renderer.finish(ids, self.lengths.passage_max_len, form.ending, has_ending)

    def _ids(self, texts: Sequence[str], form: TextFormat, instructions: Sequence[str | None]) -> Ragged:
        encode = self.renderer.tokenizer.encode
        parts = (list(map(form.render, instructions[part], texts[part])) for part in blocks(len(texts), _TEXTS_AT_ONCE))
        return Ragged.stack(list(map(encode, parts)))
