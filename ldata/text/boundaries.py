"""Finds the places where a text can be divided without changing any of its tokens.

Whether a place is such a boundary depends on the tokenizer and on the two characters beside it. Each rule here follows
from how the steps of one family of tokenizers work. A tokenizer with any other step has no boundaries.
"""

import json
import string
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import Unigram
from tokenizers.normalizers import Normalizer

from ldata.common.ragged import Array

TEXT_START = "\ufdd2"
"""Stands before each text where several are joined. Unicode keeps this character out of text."""

Step = dict[str, Any]  # a normaliser or a pre-tokenizer, as tokenizer.json describes it

# The rules go by a character's kind. Each ASCII character is its own kind, and these are the others.
_PRINTABLE = 128
_HAN = 129
_UNSAFE = 130  # white space, controls, and what a normaliser may turn into ASCII or into a space
_SPACE_BEFORE_LETTER = 131
_START = 132
_KINDS = 133

_LETTERS = list(string.ascii_letters.encode())
_ALPHANUMERIC = [*_LETTERS, *string.digits.encode()]
_VISIBLE = [*_ALPHANUMERIC, *string.punctuation.encode(), _PRINTABLE, _HAN]
_SPACES = [ord(" "), _SPACE_BEFORE_LETTER]
_BREAKS = list(b"\t\n\r")
_PUNCTUATION = list(string.punctuation.replace("'", "").encode())  # some patterns keep "it's" in one piece

_SCORE_UNIT = 2.0**-26  # SentencePiece's scores are float32, and so multiples of this, whose sums are exact in float64

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_KNOWN_PATTERNS = {
    "Llama 3": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITE_SPACE}",
    "Qwen 2": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITE_SPACE}",
    "Qwen 3.5": (
        rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITE_SPACE}"
    ),
    "Tekken": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITE_SPACE}"
    ),
    "o200k": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|\p{{N}}{{1,3}}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITE_SPACE}"
    ),
}


@dataclass(frozen=True)
class Boundaries:
    """Where one tokenizer's texts can be divided.

    Attributes:
        between: [kinds, kinds], true where there is a boundary between characters of those two kinds.
        lead: A character that can stand before any boundary. Put before a word, it keeps the tokenizer from treating
            that word as the start of a text.
        normalizer: The tokenizer's, if it has a precompiled table.
        before_starts: The code points after which the normaliser may start anew: `TEXT_START`, and the last of each
            added token.
    """

    between: Array
    lead: str
    normalizer: Normalizer | None
    before_starts: Array

    @staticmethod
    def of(backend: Tokenizer) -> "Boundaries | None":
        """Returns a tokenizer's boundaries, or None if none are known for its kind."""
        between = _boundaries_of_family(backend)
        if between is None or not _spare_added_tokens(between, backend):
            return None
        lead = max(_LETTERS, key=lambda letter: between[letter].sum())
        between &= between[lead]
        between[:, _START] = True
        if not between[lead, ord(" ")]:
            return None
        has_table = "Precompiled" in _types(_steps(backend.normalizer, "normalizers"))
        last_characters = {token.content[-1] for token in backend.get_added_tokens_decoder().values()}
        before_starts = code_points(TEXT_START + "".join(last_characters))
        return Boundaries(between, chr(lead), backend.normalizer if has_table else None, before_starts)

    def hold_for(self, characters: Array) -> bool:
        """Returns whether texts with those code points can be divided at all.

        When a precompiled table deletes the first character of a text, the tokenizer shifts all later offsets.
        """
        if self.normalizer is None:
            return True
        first_characters = np.unique(characters[1:][np.isin(characters[:-1], self.before_starts, kind="sort")])
        return all(self.normalizer.normalize_str(chr(first)) for first in first_characters.tolist())

    def find(self, characters: Array) -> Array:
        """Returns, for each of those code points, whether there is a boundary before it. The first has one."""
        kinds = _kinds_of(characters)
        is_boundary = np.ones(len(kinds), bool)
        is_boundary[1:] = self.between.take(kinds[:-1].astype(np.uint16) * _KINDS + kinds[1:])
        return is_boundary


def code_points(text: str) -> Array:
    """Returns the number of each character."""
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _kinds_of(characters: Array) -> Array:
    kinds = _kind_by_code_point().take(characters)
    lower_case = kinds[1:] | 0x20
    is_before_letter = (lower_case >= ord("a")) & (lower_case <= ord("z"))
    is_marked = (kinds[:-1] == ord(" ")) & is_before_letter
    # As a sum, since assigning through a mask takes ten times as long.
    kinds[:-1] += is_marked.view(np.uint8) * np.uint8(_SPACE_BEFORE_LETTER - ord(" "))
    return kinds


@cache
def _kind_by_code_point() -> Array:
    is_printable = np.fromiter(map(str.isprintable, map(chr, range(sys.maxunicode + 1))), bool)
    kinds = np.where(is_printable, _PRINTABLE, _UNSAFE).astype(np.uint8)
    kinds[:128] = np.arange(128)
    kinds[0x4E00:0xA000] = _HAN
    kinds[code_points("\u037e\u1fef\u212a\u2581")] = _UNSAFE  # NFC makes ; ` K of three; SentencePiece's space
    kinds[ord(TEXT_START)] = _START
    return kinds


# The families


def _boundaries_of_family(backend: Tokenizer) -> Array | None:
    normalizers = _steps(backend.normalizer, "normalizers")
    splitters = _steps(backend.pre_tokenizer, "pretokenizers")
    if getattr(backend.model, "dropout", None):
        return None
    between = np.zeros((_KINDS, _KINDS), bool)
    between[np.ix_(_VISIBLE, _SPACES)] = True
    between[np.ix_(_ALPHANUMERIC, _BREAKS)] = True

    if _is_whole_text_bpe(backend, normalizers, splitters):
        between[np.ix_(_ALPHANUMERIC, _PUNCTUATION)] = True
        _join_within(between, (token.replace("\u2581", " ") for token in backend.get_vocab(with_added_tokens=False)))
        return between

    between[[ord(" "), *_BREAKS], _SPACE_BEFORE_LETTER] = True  # which parts a word from its indentation
    if _is_like_bert(normalizers, splitters):
        between[np.ix_(_ALPHANUMERIC, _PUNCTUATION)] = True
        between[_VISIBLE, _HAN] = any(step.get("handle_chinese_chars") for step in normalizers)
        return between
    if _is_byte_level(normalizers, splitters):
        between[np.ix_(_ALPHANUMERIC, _PUNCTUATION)] = True
        return between
    if _splits_at_white_space(backend, normalizers, splitters):
        between[np.ix_(_ALPHANUMERIC, _PUNCTUATION)] = _unigram_parts_at_punctuation(backend, normalizers)
        return between
    return None


def _steps(part: Any, key: str) -> list[Step]:
    """Returns the steps of a normaliser or of a pre-tokenizer. A sequence within a sequence stays one step."""
    if part is None:
        return []
    step = json.loads(part.__getstate__())
    return step[key] if step["type"] == "Sequence" else [step]


def _types(steps: list[Step]) -> list[str]:
    return [step["type"] for step in steps]


def _is_like_bert(normalizers: list[Step], splitters: list[Step]) -> bool:
    return _types(splitters) == ["BertPreTokenizer"] and set(_types(normalizers)) <= {"BertNormalizer", "Lowercase"}


def _is_byte_level(normalizers: list[Step], splitters: list[Step]) -> bool:
    """Returns whether GPT-2's pattern, or one of `_KNOWN_PATTERNS`, splits the text."""
    if not set(_types(normalizers)) <= {"NFC", "Lowercase"}:
        return False
    if _types(splitters) == ["ByteLevel"]:
        return splitters[0]["use_regex"]
    if _types(splitters) == ["Digits", "ByteLevel"]:
        return splitters[1]["use_regex"] and not splitters[1]["add_prefix_space"]
    if _types(splitters) == ["Split", "ByteLevel"]:
        split = splitters[0]
        keeps_each_match = (split["behavior"], split["invert"]) in [("Isolated", False), ("Removed", True)]
        return keeps_each_match and split["pattern"].get("Regex") in _KNOWN_PATTERNS.values()
    return False


def _splits_at_white_space(backend: Tokenizer, normalizers: list[Step], splitters: list[Step]) -> bool:
    """Returns whether it is SentencePiece as T5, XLM-R and ALBERT have it."""
    if _types(splitters) != ["WhitespaceSplit", "Metaspace"] or splitters[1]["prepend_scheme"] == "first":
        return False
    for step in normalizers:
        if step["type"] == "Replace":
            replaced = step["pattern"].get("String", "")
            if replaced.split() != [replaced]:
                return False
        elif step["type"] not in ("Precompiled", "NFC", "NFD", "NFKC", "NFKD", "StripAccents", "Lowercase"):
            return False
    # A precompiled table is the model's own, and could delete white space.
    return not normalizers or len(backend.normalizer.normalize_str("a b\tc\nd\re\r\nf").split()) == 6


def _unigram_parts_at_punctuation(backend: Tokenizer, normalizers: list[Step]) -> Array:
    """Returns [_ALPHANUMERIC, _PUNCTUATION], true where every path through a Unigram model's lattice has a node.

    The best path is then the best before that node and the best after it, provided that scores add up without rounding.
    Otherwise the score so far would decide ties, such as "00" "0" against "0" "00".
    """
    parts = np.zeros((len(_ALPHANUMERIC), len(_PUNCTUATION)), bool)
    if not isinstance(backend.model, Unigram):
        return parts
    scores = dict(json.loads(backend.model.__getstate__())["vocab"])
    if np.any(np.fromiter(scores.values(), float) % _SCORE_UNIT):
        return parts
    in_no_piece = np.ones((_KINDS, _KINDS), bool)
    _join_within(in_no_piece, scores)
    replaced = "".join(step["pattern"]["String"] for step in normalizers if step["type"] == "Replace")
    changeable = {*replaced, *"<=>"}  # a combining stroke makes another character of these three
    for row, column in np.ndindex(parts.shape):
        written = chr(_ALPHANUMERIC[row]) + chr(_PUNCTUATION[column])
        pair = backend.normalizer.normalize_str(written) if normalizers else written
        if pair in (written, written.lower()) and changeable.isdisjoint(written + pair):
            # Two unknown characters would become one token.
            parts[row, column] = pair[0] in scores and in_no_piece[ord(pair[0]), ord(pair[1])]
    return parts


def _is_whole_text_bpe(backend: Tokenizer, normalizers: list[Step], splitters: list[Step]) -> bool:
    """Returns whether it is SentencePiece as Llama 2, Mistral and Gemma have it, where merges may span words.

    Two characters that no token of the vocabulary has side by side are still never merged.
    """
    model: Any = backend.model
    if not getattr(model, "byte_fallback", False):  # without it, neighbouring unknown characters become one token
        return False
    if model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    marks_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
    if normalizers in ([marks_spaces], [{"type": "Prepend", "prepend": "\u2581"}, marks_spaces]):
        return all(step.get("pattern") == {"String": " "} and not step["invert"] for step in splitters)  # none is left
    return not normalizers and _types(splitters) == ["Metaspace"] and splitters[0]["replacement"] == "\u2581"


# Added tokens


def _spare_added_tokens(between: Array, backend: Tokenizer) -> bool:
    """Removes each boundary that an added token could span or shift. Returns False if that cannot be told."""
    tokens = list(backend.get_added_tokens_decoder().values())
    _join_within(between, (token.content for token in tokens))
    keeps_spelling = set(_types(_steps(backend.normalizer, "normalizers"))) <= {"NFC"}
    for token in tokens:
        if token.special and backend.encode_special_tokens:
            continue  # it is read as plain characters
        if token.single_word or (token.normalized and not (keeps_spelling and token.content.isascii())):
            return False
        # What follows an added token is tokenised like the start of a text.
        between[_kinds_of(code_points(token.content))[-1]] = False
        takes_white_space = token.rstrip or (token.lstrip and token.content[0].isspace())
        if takes_white_space or token.content[0] in string.ascii_letters:  # then a run of white space must stay whole
            between[[ord(" "), *_BREAKS]] = False
    return True


def _join_within(between: Array, tokens: Iterable[str]) -> None:
    """Removes the boundary between any two characters that are neighbours in one of the tokens."""
    kinds = _kind_by_code_point().take(code_points(TEXT_START.join(tokens)))
    between[kinds[:-1], kinds[1:]] = False
    between[kinds[:-1][kinds[1:] == ord(" ")], _SPACE_BEFORE_LETTER] = False
