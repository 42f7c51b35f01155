"""Choosing tokens to mask, and corrupting them.

Every choice follows one rule. A text is divided into units (tokens, words or spans of words) and has a budget of
tokens. The units are visited in random order, and each is taken whole if it still fits the budget. Giving every unit a
random key, and visiting by rising key, lets that run for many rows at once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ldata.common.ragged import Array, Ragged
from ldata.common.randomness import Randomness
from ldata.text.padding import fill, real_tokens
from ldata.text.tokenizer import Tokenizer

__all__ = ["add_a_word_where_none_fits", "choose_spans", "choose_tokens", "choose_words", "corrupt", "draw_pools"]

IGNORED = -100
_NEVER = np.uint32(2**32 - 1)  # the key of what cannot be masked
_MASKED, _MASKED_OR_REPLACED = 0.8, 0.9


@dataclass(frozen=True)
class Units:
    """For each token, [rows, width]: the column at which its unit starts, and the maskable tokens of that unit.

    A token that cannot be masked has size 0. A single row stands for any number of equal ones.
    """

    first: Array
    sizes: Array

    @staticmethod
    def starting_at(starts: Array, maskable: Array) -> "Units":
        rows, width = starts.shape
        first = np.maximum.accumulate(starts * np.arange(width, dtype=np.int32), axis=1)
        flat = first + np.arange(rows)[:, None] * width
        return Units(first, np.bincount(flat[maskable], minlength=flat.size).astype(np.int32)[flat] * maskable)

    def take(self, rows: Array) -> "Units":
        return self if len(self.first) == 1 else Units(self.first[rows], self.sizes[rows])


@dataclass(frozen=True)
class PaddedTexts:
    """A batch of texts, padded on the right. All arrays are [rows, width]."""

    ids: Array
    is_token: Array
    maskable: Array
    word_starts: Array

    @staticmethod
    def pad(ids: Ragged, word_starts: Ragged, tokenizer: Tokenizer, width: int = 0) -> "PaddedTexts":
        is_token = real_tokens(ids.lengths, max(width, int(ids.lengths.max())))
        padded, starts = fill(is_token, ids, tokenizer.pad_id), np.zeros_like(is_token)
        starts[is_token] = word_starts.flat()
        return PaddedTexts(padded, is_token, tokenizer.is_ordinary.take(padded) & is_token, starts)

    @cached_property
    def words(self) -> Units:
        return Units.starting_at(self.word_starts, self.maskable)

    def labels(self, labelled: Array, is_real: Array) -> Array:
        return np.where(labelled & is_real[:, None], self.ids, IGNORED)

    def budgets(self, rate: float) -> Array:
        """That share of each text's maskable tokens: at least one, unless the rate is 0."""
        counts = _count(self.maskable)
        return np.minimum(np.maximum(np.rint(counts * rate), rate > 0), counts).astype(np.int64)


def choose_tokens(texts: PaddedTexts, rate: float, rng: Randomness) -> Array:
    """bool [rows, width]. Each token is a unit of its own, and so keeps its own draw as its key."""
    rows, width = texts.ids.shape
    tokens = Units(np.broadcast_to(np.arange(width, dtype=np.int32), (rows, width)), texts.maskable.view(np.int8))
    keys = np.where(texts.maskable, _draws(width, rng, "order")[:, :width], _NEVER)
    return _choose_by(keys, tokens, texts.budgets(rate))


def choose_words(texts: PaddedTexts, rate: float, rng: Randomness) -> Array:
    return _choose(texts.words, texts.budgets(rate), rng)


def choose_spans(texts: PaddedTexts, rate: float, rng: Randomness, max_words: int = 3) -> Array:
    """Spans of k words, where k up to `max_words` has odds of 1/k. Single words fill what no span fits."""
    rows, width = texts.ids.shape
    odds = np.cumsum(1 / np.arange(1, max_words + 1))
    lengths = 1 + np.searchsorted(odds[:-1] / odds[-1], rng.uniform("span lengths", width))
    opens_span = np.zeros((rows, width + 2), bool)  # by word, counted from 1
    opens_span[:, 1] = True
    np.put_along_axis(opens_span, np.minimum(1 + lengths.cumsum(axis=1), width + 1), True, axis=1)
    starts = texts.word_starts & np.take_along_axis(opens_span, texts.word_starts.cumsum(axis=1), axis=1)

    budgets = texts.budgets(rate)
    chosen = _choose(Units.starting_at(starts, texts.maskable), budgets, rng)
    if (_count(chosen) < budgets).any():
        _top_up(chosen, _keys(texts.words, rng, "last words"), texts.words, budgets)
    return chosen


def add_a_word_where_none_fits(chosen: Array, texts: PaddedTexts, rate: float, rng: Randomness) -> None:
    """Takes one of the shortest words of each text that has a budget but no choice."""
    if (is_empty := ~chosen.any(axis=1) & (texts.budgets(rate) > 0)).any():
        shortest = np.where(texts.maskable, texts.words.sizes, texts.ids.shape[1]).min(axis=1)
        _top_up(chosen, _keys(texts.words, rng, "last words"), texts.words, shortest * is_empty)


def draw_pools(
    texts: PaddedTexts, rate: float, sizes: Array, generators: Iterable[np.random.Generator], most: int
) -> Array:
    """bool [rows, most, width]: of a text's entries, the first `sizes` are independent choices among its words."""
    (rows, width), budgets = texts.ids.shape, texts.budgets(rate)
    pools, lengths = np.zeros((rows, most, width), bool), texts.is_token.sum(axis=1).tolist()
    short_entries, short_keys = [], []
    generators = list(generators)  # seeding is slower between texts, whose keys empty the cache
    # Text by text: one text's keys fit the processor's cache, and no work goes to padding.
    for row, (length, size, budget, generator) in enumerate(zip(lengths, sizes, budgets, generators, strict=True)):
        keys = _pool_keys(texts.words.first[row, :length], texts.words.sizes[row, :length], size, generator)
        ordered = np.partition(keys, budget, axis=1)
        np.less(keys, ordered[:, budget, None], out=pools[row, :size, :length])
        # A choice falls short where the first token too many shares its key with one within the budget.
        short = np.flatnonzero(ordered[:, :budget].max(axis=1, initial=0) == ordered[:, budget])
        short_entries.append(row * most + short)
        short_keys.append(np.full((len(short), width), _NEVER))
        short_keys[-1][:, :length] = keys[short]

    entries, choices = np.concatenate(short_entries), pools.reshape(-1, width)
    chosen = choices[entries]
    _top_up(chosen, np.concatenate(short_keys), texts.words.take(entries // most), budgets[entries // most])
    choices[entries] = chosen
    return pools


def _pool_keys(first: Array, sizes: Array, count: int, generator: np.random.Generator) -> Array:
    width = len(first)
    # The raw stream, which is the fastest, and the only one that NumPy promises never to change.
    keys = generator.bit_generator.random_raw((count, (width + 1) // 2)).view(np.uint32)[:, :width]
    later = np.flatnonzero(first != np.arange(width))
    keys[:, later] = keys[:, first[later]]
    keys[:, sizes == 0] = _NEVER
    return keys


def corrupt(texts: PaddedTexts, chosen: Array, rng: Randomness, tokenizer: Tokenizer) -> Array:
    """The ids, where each chosen token is masked (80%), replaced by any ordinary token (10%) or kept (10%)."""
    counts = _count(chosen)
    draws = rng.uniform("corruption", counts.max())[np.arange(counts.max()) < counts[:, None]]
    # Within its band a draw is uniform again, so it can pick the replacement too.
    picks = ((draws - _MASKED) / (_MASKED_OR_REPLACED - _MASKED) * len(tokenizer.ordinary_ids)).astype(np.int64)
    changed = np.where(draws < _MASKED, tokenizer.mask_id, tokenizer.ordinary_ids.take(picks, mode="clip"))
    ids, is_changed = texts.ids.copy(), draws < _MASKED_OR_REPLACED
    ids.put(np.flatnonzero(chosen)[is_changed], changed[is_changed])
    return ids


def _count(flags: Array) -> Array:
    return flags.view(np.uint8).sum(axis=1, dtype=np.int32)  # several times faster than a sum of booleans


def _choose(units: Units, budgets: Array, rng: Randomness) -> Array:
    return _choose_by(_keys(units, rng, "order"), units, budgets)


def _choose_by(keys: Array, units: Units, budgets: Array) -> Array:
    ordered = np.sort(np.column_stack([keys, np.full(len(keys), _NEVER)]), axis=1)
    # Tokens of a unit share a key, so this takes the units before the one that holds the first token too many.
    chosen = keys < ordered[np.arange(len(keys)), budgets, None]
    _top_up(chosen, keys, units, budgets)
    return chosen


def _keys(units: Units, rng: Randomness, purpose: str) -> Array:
    rows, width = units.first.shape
    draws = _draws(width, rng, purpose)
    return np.where(units.sizes > 0, draws.take(units.first + np.arange(rows)[:, None] * draws.shape[1]), _NEVER)


def _draws(width: int, rng: Randomness, purpose: str) -> Array:
    return rng.bits(purpose, (width + 1) // 2).view(np.uint32)


def _top_up(chosen: Array, keys: Array, units: Units, budgets: Array | int) -> None:
    """Adds units by rising key while they fit. One that was passed over never fits later, so it needs no mark."""
    left = np.asarray(budgets, np.int32) - _count(chosen)
    rows = np.flatnonzero(left > 0)
    first, sizes = np.broadcast_to(units.first, chosen.shape), np.broadcast_to(units.sizes, chosen.shape)
    while len(rows):
        own, taken = units.take(rows), chosen[rows]
        candidates = keys[rows] | -(taken | (own.sizes > left[rows, None])).astype(np.uint32)  # -1 is `_NEVER`
        best = candidates.argmin(axis=1)
        found = candidates[np.arange(len(rows)), best] != _NEVER
        # By unit rather than by key, since two units can draw the same.
        chosen[rows] = taken | (own.first == np.where(found, first[rows, best], -1)[:, None]) & (own.sizes > 0)
        left[rows] -= sizes[rows, best]
        rows = rows[found & (left[rows] > 0)]
