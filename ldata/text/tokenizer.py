"""Wraps a Hugging Face tokenizer so that users' text is only ever text."""

import copy
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tokenizers

from ldata.common.cached_properties import forget_cached_properties
from ldata.common.errors import UserError, warn
from ldata.common.files import digest_of
from ldata.common.pretrained import Pretrained
from ldata.common.ragged import Array, Ragged, packed_ints
from ldata.text.boundaries import Boundaries
from ldata.text.chat_templates import borrow_chat_template
from ldata.text.loading import load_tokenizer, model_config_beside
from ldata.text.placed import Encodings, Placed
from ldata.text.word_memory import SpreadTokens, WordMemory

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Put before a special token that is meant as one. Unicode keeps U+FDD0 out of text for just such internal use.
_MEANT = "\ufdd0\ufdef7f3a9c51\ufdd0"
_QUOTED = "\ufdd1\ufdef7f3a9c51\ufdd1"  # and this into one that is not
_QUOTES = re.compile(f"{_QUOTED}|{re.escape(json.dumps(_QUOTED)[1:-1])}")  # also as a template's JSON escapes it
_FEWEST_CHARACTERS = 20_000  # in one call, for the memory of words to save time


class _PlainBackend(NamedTuple):
    """A copy of a tokenizer that knows special tokens only under their marked spelling.

    Marking lets a whole rendered string be encoded at once; pieces encoded apart would not give the same ids.
    """

    backend: tokenizers.Tokenizer
    true_ids: Array  # for each id of the copy, the original's


class Tokenizer:
    """Encodes `[SEP]` or `<|endoftext|>` as plain characters, unless it was passed through `mark`.

    Args:
        name: A Hub id, a folder, or a loaded tokenizer, which is copied and never changed. Loading waits for first use.
        markers: Special tokens to add to the vocabulary.
        cache_dir: Where a Hub id's files are kept; by default in the Hugging Face cache.
        revision: A branch, tag or commit on the Hub.
        trust_remote_code: Whether Python code that comes with the tokenizer may run.
        from_pretrained: Further arguments for `AutoTokenizer.from_pretrained`, such as `tgt_lang`.
    """

    def __init__(
        self,
        name: "str | os.PathLike[str] | PreTrainedTokenizerFast",
        markers: Sequence[str] = (),
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        from_pretrained: Mapping[str, Any] | None = None,
    ) -> None:
        if callable(name) and (revision or from_pretrained):
            raise UserError("A loaded tokenizer takes no revision and no from_pretrained. Give its name instead.")
        self.name = name
        self.markers = tuple(markers)
        self.cache_dir = Path(cache_dir).expanduser() if cache_dir else cache_dir
        self.added_tokens: tuple[str, ...] = ()
        self.chat_template_from: str | None = None
        self.lower_case = False
        self.default_arguments: Mapping[str, Any] = {}
        options = {"revision": revision, "trust_remote_code": trust_remote_code, "from_pretrained": from_pretrained}
        self.__options = Pretrained.of({"name": "", **options}, "data.tokenizer")
        self.__exact_unigram = _unigram_of(name)

    def __getstate__(self) -> dict[str, Any]:
        # Pickling loses the settings of the first, and the others are large.
        left_out = ("_plain", "_vocabulary", "_word_memory")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __str__(self) -> str:
        return str(getattr(self.name, "name_or_path", self.name)) or type(self.name).__name__

    def with_markers(self, markers: Sequence[str]) -> "Tokenizer":
        """Returns a new tokenizer that has those special tokens as well."""
        return self.extended(markers=markers)

    def extended(
        self,
        *,
        markers: Sequence[str] = (),
        tokens: Sequence[str] = (),
        chat_template_from: str | None = None,
        lower_case: bool = False,
        defaults: Mapping[str, Any] | None = None,
    ) -> "Tokenizer":
        """Returns a new tokenizer with further special tokens, further ordinary tokens, or another chat template.

        Args:
            chat_template_from: A file, or a model, whose tokenizer also gives the tokens that its template spells.
            lower_case: Makes it turn all text into lower case first.
            defaults: Arguments for loading it, where its own `from_pretrained` has none of the same name.
        """
        changed = copy.copy(self)
        forget_cached_properties(changed)
        changed.markers = (*self.markers, *markers)
        changed.added_tokens = (*self.added_tokens, *tokens)
        changed.chat_template_from = chat_template_from or self.chat_template_from
        changed.lower_case = lower_case or self.lower_case
        if not callable(self.name):
            changed.default_arguments = {**self.default_arguments, **(defaults or {})}
        return changed

    def with_chat_template(self, template: str | None) -> "PreTrainedTokenizerFast":
        """Returns the Hugging Face tokenizer to export, with that chat template or with none."""
        loaded = copy.copy(self.pretrained)
        loaded.chat_template = template
        return loaded

    def warn_if_too_long(self, option: str, length: int) -> None:
        """Warns if the length that `option` sets is more than the tokenizer is made for.

        It is meant for a length that shapes the store, where no model may be at hand to refuse it.
        """
        if length > self.pretrained.model_max_length:
            warn(f"{option}={length} is beyond the {self.pretrained.model_max_length} tokens that {self} is made for.")

    def belongs_to_encoder_decoder(self) -> bool:
        """Returns whether the model config beside the tokenizer is an encoder-decoder's. Without one, it is not."""
        config = model_config_beside(self.origin)
        return config is not None and config.is_encoder_decoder

    @property
    def origin(self) -> Pretrained:
        """Where it is loaded from, and with which options."""
        name = self.name.name_or_path if callable(self.name) else self.name
        arguments = {**self.default_arguments, **self.__options.from_pretrained}
        if self.cache_dir:
            arguments["cache_dir"] = self.cache_dir
        return replace(self.__options, name=Pretrained.of(name).name, from_pretrained=arguments)

    @cached_property
    def pretrained(self) -> "PreTrainedTokenizerFast":
        """The Hugging Face tokenizer, with the markers and with a pad token."""
        loaded: Any = copy.deepcopy(self.name) if callable(self.name) else self._load()
        if not isinstance(getattr(loaded, "backend_tokenizer", None), tokenizers.Tokenizer):
            raise UserError(f"data.tokenizer.name: {self} is not a fast tokenizer. Use one with a tokenizer.json.")
        if not callable(self.name):
            self.__exact_unigram = _unigram_of(loaded)
        loaded.backend_tokenizer.no_truncation()
        loaded.backend_tokenizer.no_padding()
        if self.lower_case:
            _lower_case_first(loaded.backend_tokenizer)
        self.__own_size = len(loaded)
        if self.chat_template_from:
            borrow_chat_template(loaded, self.chat_template_from, self.cache_dir)
        loaded.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in self.added_tokens])
        markers = [tokenizers.AddedToken(marker, special=True, normalized=False) for marker in self.markers]
        loaded.add_tokens(markers, special_tokens=True)
        if loaded.pad_token is None:
            if not (loaded.unk_token or loaded.eos_token):
                raise UserError(f"data.tokenizer.name: {self} has no pad, unknown or end token. Give it one.")
            loaded.pad_token = loaded.unk_token or loaded.eos_token
        return loaded

    @property
    def added_ids(self) -> range:
        """The ids of the markers and other tokens that were added to those which `name` has."""
        size = len(self.pretrained)
        return range(self.__own_size, size)

    def spelled_ids(self, template: str | Mapping[str, str] | None) -> list[int]:
        """Returns the ids of the special and other added tokens that a template spells, or any of several."""
        text = "\n".join(template.values()) if isinstance(template, Mapping) else template or ""
        added = self.pretrained.backend_tokenizer.get_added_tokens_decoder()
        # Some vocabularies have runs of spaces as added tokens, which any indented template spells.
        return sorted(index for index, token in added.items() if token.content.strip() and token.content in text)

    @cached_property
    def pad_id(self) -> int:
        """The id that pads. A tokenizer without a pad token uses its unknown token, or else its end token."""
        return self.pretrained.pad_token_id

    @property
    def special_tokens(self) -> dict[str, Any]:
        """Each special token and its id by name: `eos_token`, `eos_token_id`, and so on."""
        backend = self.pretrained.backend_tokenizer
        tokens = {name: str(token) for name, token in self.pretrained.special_tokens_map.items()}
        ids = {f"{name}_id": backend.token_to_id(token) for name, token in tokens.items()}
        return tokens | ids

    @cached_property
    def mask_id(self) -> int:
        """The id of the mask token. Reading it raises a `UserError` if the tokenizer has none."""
        if self.pretrained.mask_token is None:
            raise UserError(
                f"data.tokenizer.name: {self} has no mask token. Set model.name to a masked language model, such as "
                "google-bert/bert-base-uncased."
            )
        return self.pretrained.mask_token_id

    @cached_property
    def is_ordinary(self) -> Array:
        """For each id, whether it is a token of text: neither special nor the unknown one."""
        ordinary = self._for_each_id(lambda token: True)
        ordinary[[*self._specials, *self.pretrained.all_special_ids, *np.concatenate(self.frame)]] = False
        return ordinary

    @cached_property
    def ordinary_ids(self) -> Array:
        """The ids for which `is_ordinary` is true, in ascending order."""
        return np.flatnonzero(self.is_ordinary)

    @cached_property
    def begins_with_space(self) -> Array:
        """For each id, whether it has SentencePiece's mark for a space before it."""
        return self._for_each_id(lambda token: token.startswith("\u2581"))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that holds every id."""
        return np.min_scalar_type(self._vocabulary_size - 1)

    @cached_property
    def frame(self) -> tuple[Array, Array]:
        """The ids that the tokenizer puts before and after a text, such as `[CLS]` and `[SEP]`."""
        return self._around_text(self.pretrained.backend_tokenizer.encode("a"))

    @cached_property
    def target_frame(self) -> tuple[Array, Array]:
        """The `frame` of an encoder-decoder's target, in which mBART, for one, has the code of another language."""
        # On a copy, since such tokenizers change their own frame for each call.
        encoding = copy.deepcopy(self.pretrained)(text_target="a").encodings[0]
        return self._around_text(encoding)

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides the ids, and not of where the tokenizer was loaded from."""
        spec = self._spec()
        rules = [spec[part] for part in ("normalizer", "pre_tokenizer", "model")]
        parts = [*rules, spec["added_tokens"], [ids.tolist() for ids in self.frame]]
        if arguments := self.origin.content_arguments():  # `tgt_lang` and `eos_token` show in none of those
            parts.append(json.dumps(arguments, sort_keys=True, default=str))
        return digest_of(parts)

    def mark(self, template: str) -> str:
        """Returns a piece of a template, changed so that `encode` reads the special tokens in it as special tokens.

        Any part of it that went through `protect` comes back as it was before that, and so stays plain text.
        """

        def marked(match: re.Match[str]) -> str:
            is_quoted, spelling = match.groups()
            return spelling if is_quoted else _MEANT + spelling

        return _QUOTES.sub("", self._special_token_pattern.sub(marked, template))

    def protect(self, text: str) -> str:
        """Returns a text that is to go into a template, changed so that `mark` gives it back as it was."""

        def quoted(match: re.Match[str]) -> str:
            # Inside the spelling, so that a template that splits a text at `</think>` does not take it for the token.
            middle = len(match[0]) // 2
            return match[0][:middle] + _QUOTED + match[0][middle:]

        return self._special_token_pattern.sub(quoted, text)

    def up_to_special_token(self, marked: str) -> str | None:
        """Returns a marked text up to and including its first special token, or None if it has none."""
        first_mark = marked.find(_MEANT)
        if first_mark < 0:
            return None
        match = self._special_token_pattern.search(marked, first_mark)
        return marked[: match.end()] if match else None

    def ends_with_special_token(self, template: str) -> bool:
        """Returns whether a template ends with the spelling of a special token."""
        return template.endswith(tuple(token.content for token in self._specials.values()))

    def encode(self, texts: Sequence[str]) -> Ragged:
        """Returns the ids of each text, uncut and without the `frame`."""
        if isinstance(texts, str):
            raise TypeError("Tokenizer.encode takes a list of texts. Put a single one in a list.")
        spread = self._by_words(texts)
        if spread is not None:
            return spread.ids
        return self._true_ids(self._plain.backend.encode_batch_fast(texts, add_special_tokens=False))

    def framed(self, ids: Ragged, max_length: int) -> Ragged:
        """Returns each row within the `frame`, cut so that it has at most `max_length` tokens with it."""
        opening, closing = self.frame
        rows = ids.head(max(max_length - len(opening) - len(closing), 0))
        return Ragged.join([Ragged.repeat(opening, len(ids)), rows, Ragged.repeat(closing, len(ids))])

    def encode_with_offsets(self, texts: Sequence[str]) -> tuple[Ragged, list[tokenizers.Encoding]]:
        """Returns the ids of `encode`, and for each text an `Encoding` with the place and the word of every token."""
        encodings = self._plain.backend.encode_batch(texts, add_special_tokens=False)
        return self._true_ids(encodings), encodings

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Returns the text that the tokenizer's decoder makes of those ids."""
        return self.pretrained.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def text_of(self, ids: list[int]) -> str | None:
        """Returns a text that `encode` turns into exactly these ids, or None if decoding them gives no such text."""
        backend = self.pretrained.backend_tokenizer
        text = self.decode(ids)
        if isinstance(backend.model, tokenizers.models.WordPiece):  # its decoder also joins punctuation to words
            pieces = " ".join(str(backend.id_to_token(token)) for token in ids)
            text = pieces.replace(f" {backend.model.continuing_subword_prefix}", "")
        marked = self.mark(text)
        return marked if self.encode([marked])[0].tolist() == ids else None

    def encode_with_places(self, texts: Sequence[str]) -> Placed:
        """Returns the ids of `encode`, with the characters and the word that each token belongs to."""
        return self._by_words(texts) or Encodings(*self.encode_with_offsets(texts))

    def forget_words(self) -> None:
        """Frees the memory in which `encode` keeps the tokens of the words that it has met."""
        vars(self).pop("_word_memory", None)

    def _around_text(self, encoding: tokenizers.Encoding) -> tuple[Array, Array]:
        text_positions = np.flatnonzero(np.array(encoding.special_tokens_mask) == 0)
        ids = np.array(encoding.ids, self.dtype)
        return ids[: text_positions[0]], ids[text_positions[-1] + 1 :]

    def _by_words(self, texts: Sequence[str]) -> SpreadTokens | None:
        """Encodes each distinct word once. Returns None where that would save no time, or could give other ids."""
        if sum(map(len, texts)) < _FEWEST_CHARACTERS or self._word_memory is None:
            return None
        return self._word_memory.encode(texts, lambda lines: Encodings(*self.encode_with_offsets(lines)))

    @cached_property
    def _word_memory(self) -> WordMemory | None:
        boundaries = Boundaries.of(self._plain.backend)
        return WordMemory(boundaries, self.dtype) if boundaries else None

    def _true_ids(self, encodings: Sequence[tokenizers.Encoding]) -> Ragged:
        plain_ids = packed_ints(encoding.ids for encoding in encodings)
        return Ragged.from_lengths(self._plain.true_ids[plain_ids], list(map(len, encodings)))

    def _for_each_id(self, holds: Callable[[str], bool]) -> Array:
        flags = np.zeros(self._vocabulary_size, bool)
        flags[[index for token, index in self._vocabulary.items() if holds(token)]] = True
        return flags

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self.pretrained.get_vocab()

    @property
    def _vocabulary_size(self) -> int:
        return max(self._vocabulary.values()) + 1

    @cached_property
    def _specials(self) -> dict[int, tokenizers.AddedToken]:
        added = self.pretrained.backend_tokenizer.get_added_tokens_decoder()
        return {index: token for index, token in added.items() if token.special}

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        """Matches a special token's spelling as group 2, and any `_QUOTED` before it as group 1."""
        longest_first = sorted((token.content for token in self._specials.values()), key=len, reverse=True)
        any_spelling = "|".join(map(re.escape, longest_first)) or "(?!)"  # the latter never matches
        first_characters = re.escape(_QUOTED[0] + "".join({spelling[0] for spelling in longest_first}))
        # The look-ahead spares trying hundreds of spellings at every character.
        return re.compile(f"(?=[{first_characters}])({_QUOTED})?({any_spelling})")

    @cached_property
    def _plain(self) -> _PlainBackend:
        spec = self._spec()
        if spec["model"]["type"] == "Unigram":
            backend = self._plain_unigram(spec)
        else:
            backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        backend.encode_special_tokens = True  # which reads their usual spelling as plain characters

        marked_tokens = [
            tokenizers.AddedToken(_MEANT + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for token in self._specials.values()
        ]
        backend.add_tokens(marked_tokens)
        marked_ids = np.array([backend.token_to_id(token.content) for token in marked_tokens], np.int64)
        true_ids = np.arange(max(self._vocabulary_size, marked_ids.max(initial=0) + 1))
        true_ids[marked_ids] = list(self._specials)
        return _PlainBackend(backend, true_ids.astype(self.dtype))

    def _plain_unigram(self, spec: dict[str, Any]) -> tokenizers.Tokenizer:
        """Returns a copy of a Unigram tokenizer whose special tokens, which are pieces too, match no plain text."""
        model = spec["model"] = json.loads(self.__exact_unigram) if self.__exact_unigram else spec["model"]
        for index, piece in enumerate(model["vocab"]):
            if index in self._specials:
                piece[0] += _MEANT
        for token in spec["added_tokens"]:
            if token["special"]:
                token["content"] += _MEANT
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        # Given as numbers, the scores keep their last bit, which decides between "00" "0" and "0" "00".
        pieces = list(map(tuple, model["vocab"]))
        backend.model = tokenizers.models.Unigram(pieces, model["unk_id"], model["byte_fallback"])
        return backend

    def _spec(self) -> dict[str, Any]:
        """Returns the content of the tokenizer's tokenizer.json, without truncation and padding."""
        return json.loads(self.pretrained.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}

    def _load(self) -> Any:
        if not self.name:
            raise UserError("model.name is not set. Set it to a Hub id or a folder.")
        return load_tokenizer(self.origin)


def _unigram_of(tokenizer: Any) -> bytes | None:
    """Returns a loaded tokenizer's model as JSON, if it is a Unigram model.

    A copy or a pickle of it would not do, since `tokenizers` reads the last bit of some scores wrongly.
    """
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    return model.__getstate__() if isinstance(model, tokenizers.models.Unigram) else None


def _lower_case_first(backend: tokenizers.Tokenizer) -> None:
    """Puts lower-casing before the steps of a tokenizer's normaliser, unless it is one of them."""
    own: Any = backend.normalizer
    is_sequence = isinstance(own, tokenizers.normalizers.Sequence)
    steps = list(own) if is_sequence else [own]
    if not any(isinstance(step, tokenizers.normalizers.Lowercase) for step in steps):
        steps = [tokenizers.normalizers.Lowercase(), *(step for step in steps if step is not None)]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
