"""Chooses tokens to mask, and corrupts them.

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
"""The label of a token that no loss counts: -100, as in transformers."""
_NEVER = np.uint32(2**32 - 1)  # the key of what cannot be masked
# The shares of the chosen tokens. The rest stay as they are.
_MASKED = 0.8
_MASKED_OR_REPLACED = 0.9


@dataclass(frozen=True)
class Units:
    """Divides texts into the units that are masked whole: tokens, words or spans of words.

    Both arrays are [rows, width], and a single row stands for any number of equal ones. The words of
    "[CLS] play ##ing ball" have `first` [[0, 1, 1, 3]] and `sizes` [[0, 2, 2, 1]].

    Attributes:
        first: For each token, the column at which its unit starts.
        sizes: For each token, the number of maskable tokens in its unit, or 0 if it cannot be masked itself.
    """

    first: Array
    sizes: Array

    @staticmethod
    def starting_at(starts: Array, maskable: Array) -> "Units":
        """Returns the units that begin where `starts` is true. Both arguments are bool [rows, width]."""
        rows, width = starts.shape
        first = np.maximum.accumulate(starts * np.arange(width, dtype=np.int32), axis=1)
        unit_of_token = first + np.arange(rows)[:, None] * width  # numbered through all rows
        unit_sizes = np.bincount(unit_of_token[maskable], minlength=unit_of_token.size).astype(np.int32)
        return Units(first, unit_sizes[unit_of_token] * maskable)

    def take(self, rows: Array) -> "Units":
        """Returns the units of those rows."""
        return self if len(self.first) == 1 else Units(self.first[rows], self.sizes[rows])


@dataclass(frozen=True)
class PaddedTexts:
    """A batch of texts to mask, padded on the right. All arrays are [rows, width].

    Attributes:
        ids: The token ids.
        is_token: False for padding.
        maskable: False for padding, special tokens and the unknown token.
        word_starts: True for each token that starts a word.
    """

    ids: Array
    is_token: Array
    maskable: Array
    word_starts: Array

    @staticmethod
    def pad(ids: Ragged, word_starts: Ragged, tokenizer: Tokenizer, width: int = 0) -> "PaddedTexts":
        """Returns the rows padded to the longest of them, or to `width` if that is more."""
        is_token = real_tokens(ids.lengths, max(width, int(ids.lengths.max())))
        padded_ids = fill(is_token, ids, tokenizer.pad_id)
        padded_starts = np.zeros_like(is_token)
        padded_starts[is_token] = word_starts.flat()
        maskable = tokenizer.is_ordinary.take(padded_ids) & is_token
        return PaddedTexts(padded_ids, is_token, maskable, padded_starts)

    @cached_property
    def words(self) -> Units:
        """The texts, divided into words."""
        return Units.starting_at(self.word_starts, self.maskable)

    def labels(self, labelled: Array, is_real: Array) -> Array:
        """Returns the ids where `labelled` is true, and `IGNORED` elsewhere and in rows that are not `is_real`."""
        return np.where(labelled & is_real[:, None], self.ids, IGNORED)

    def budgets(self, rate: float) -> Array:
        """Returns how many tokens to mask in each text: that share of its maskable ones, rounded.

        A text with any maskable token gets at least one, unless the rate is 0.
        """
        maskable_counts = _count_per_row(self.maskable)
        fewest = 1 if rate > 0 else 0
        budgets = np.maximum(np.rint(maskable_counts * rate), fewest)
        return np.minimum(budgets, maskable_counts).astype(np.int64)


def choose_tokens(texts: PaddedTexts, rate: float, rng: Randomness) -> Array:
    """Chooses single tokens, and returns bool [rows, width] that is true for them."""
    rows, width = texts.ids.shape
    # Each token is a unit of its own, and so keeps its own draw as its key.
    columns = np.broadcast_to(np.arange(width, dtype=np.int32), (rows, width))
    tokens = Units(columns, texts.maskable.view(np.int8))
    keys = np.where(texts.maskable, _draws(width, rng, "order")[:, :width], _NEVER)
    return _choose_by_keys(keys, tokens, texts.budgets(rate))


def choose_words(texts: PaddedTexts, rate: float, rng: Randomness) -> Array:
    """Chooses whole words, and returns bool [rows, width] that is true for their tokens."""
    return _choose(texts.words, texts.budgets(rate), rng)


def choose_spans(texts: PaddedTexts, rate: float, rng: Randomness, max_words: int = 3) -> Array:
    """Chooses spans of words, and returns bool [rows, width] that is true for their tokens.

    A span has k words, where k up to `max_words` has odds of 1/k. Single words fill what no span fits.
    """
    span_starts = _draw_span_starts(texts, rng, max_words)
    budgets = texts.budgets(rate)
    chosen = _choose(Units.starting_at(span_starts, texts.maskable), budgets, rng)
    if (_count_per_row(chosen) < budgets).any():
        _top_up(chosen, _keys(texts.words, rng, "last words"), texts.words, budgets)
    return chosen


def _draw_span_starts(texts: PaddedTexts, rng: Randomness, max_words: int) -> Array:
    """Divides each text into spans, and returns bool [rows, width] that is true for the first token of each."""
    rows, width = texts.ids.shape
    cumulative_odds = np.cumsum(1 / np.arange(1, max_words + 1))
    thresholds = cumulative_odds[:-1] / cumulative_odds[-1]
    span_lengths = 1 + np.searchsorted(thresholds, rng.uniform("span lengths", width))

    # A flag for each word, counted from 1. The last column takes the spans that start beyond the text.
    opens_span = np.zeros((rows, width + 2), bool)
    opens_span[:, 1] = True
    np.put_along_axis(opens_span, np.minimum(1 + span_lengths.cumsum(axis=1), width + 1), True, axis=1)
    word_of_token = texts.word_starts.cumsum(axis=1)
    return texts.word_starts & np.take_along_axis(opens_span, word_of_token, axis=1)


def add_a_word_where_none_fits(chosen: Array, texts: PaddedTexts, rate: float, rng: Randomness) -> None:
    """Adds to `chosen`, in place, one of the shortest words of each text that has a budget but no chosen token."""
    is_empty = ~chosen.any(axis=1) & (texts.budgets(rate) > 0)
    if not is_empty.any():
        return
    shortest_word = np.where(texts.maskable, texts.words.sizes, texts.ids.shape[1]).min(axis=1)
    budgets = np.where(is_empty, shortest_word, 0)
    _top_up(chosen, _keys(texts.words, rng, "last words"), texts.words, budgets)


def draw_pools(
    texts: PaddedTexts, rate: float, sizes: Array, generators: Iterable[np.random.Generator], most: int
) -> Array:
    """Draws a pool of independent choices of whole words for each text, and returns them as bool [rows, most, width].

    Args:
        sizes: The number of choices for each text. Its further entries are all false.
        generators: One for each text.
        most: The entries that each pool has room for.
    """
    rows, width = texts.ids.shape
    budgets = texts.budgets(rate)
    lengths = texts.is_token.sum(axis=1).tolist()
    pools = np.zeros((rows, most, width), bool)
    short_entries = []  # the choices that stay below their budget, numbered through all pools
    short_keys = []
    generators = list(generators)  # seeding is slower between texts, whose keys empty the cache

    # Text by text: one text's keys fit the processor's cache, and no work goes to padding.
    for row, (length, size, budget, generator) in enumerate(zip(lengths, sizes, budgets, generators, strict=True)):
        keys = _pool_keys(texts.words.first[row, :length], texts.words.sizes[row, :length], size, generator)
        ordered = np.partition(keys, budget, axis=1)
        np.less(keys, ordered[:, budget, None], out=pools[row, :size, :length])
        # A choice falls short where the first token too many shares its key with one within the budget.
        short = np.flatnonzero(ordered[:, :budget].max(axis=1, initial=0) == ordered[:, budget])
        padded_keys = np.full((len(short), width), _NEVER)
        padded_keys[:, :length] = keys[short]
        short_entries.append(row * most + short)
        short_keys.append(padded_keys)

    entries = np.concatenate(short_entries)
    row_of_entry = entries // most
    all_choices = pools.reshape(-1, width)  # a view, so that writing to it changes `pools`
    chosen = all_choices[entries]
    _top_up(chosen, np.concatenate(short_keys), texts.words.take(row_of_entry), budgets[row_of_entry])
    all_choices[entries] = chosen
    return pools


def _pool_keys(first: Array, sizes: Array, count: int, generator: np.random.Generator) -> Array:
    """Returns uint32 [count, width]: that many independent draws of keys for the units of one text."""
    width = len(first)
    # The raw stream, which is the fastest, and the only one that NumPy promises never to change.
    keys = generator.bit_generator.random_raw((count, (width + 1) // 2)).view(np.uint32)[:, :width]
    later_tokens = np.flatnonzero(first != np.arange(width))  # they take the key of their unit's first token
    keys[:, later_tokens] = keys[:, first[later_tokens]]
    keys[:, sizes == 0] = _NEVER
    return keys


def corrupt(texts: PaddedTexts, chosen: Array, rng: Randomness, tokenizer: Tokenizer) -> Array:
    """Returns the ids with each chosen token masked (80%), replaced by any ordinary token (10%) or kept (10%)."""
    counts = _count_per_row(chosen)
    most = counts.max()
    draws = rng.uniform("corruption", most)[np.arange(most) < counts[:, None]]  # one for each chosen token
    # Within its band a draw is uniform again, so it can pick the replacement too.
    picks = ((draws - _MASKED) / (_MASKED_OR_REPLACED - _MASKED) * len(tokenizer.ordinary_ids)).astype(np.int64)
    new_ids = np.where(draws < _MASKED, tokenizer.mask_id, tokenizer.ordinary_ids.take(picks, mode="clip"))
    is_changed = draws < _MASKED_OR_REPLACED
    ids = texts.ids.copy()
    ids.put(np.flatnonzero(chosen)[is_changed], new_ids[is_changed])
    return ids


def _count_per_row(flags: Array) -> Array:
    return flags.view(np.uint8).sum(axis=1, dtype=np.int32)  # several times faster than a sum of booleans


def _choose(units: Units, budgets: Array, rng: Randomness) -> Array:
    return _choose_by_keys(_keys(units, rng, "order"), units, budgets)


def _choose_by_keys(keys: Array, units: Units, budgets: Array) -> Array:
    """Returns bool [rows, width]: the tokens of the units that fit each row's budget, visited by rising key."""
    # The further column gives even a budget of the whole width a key to stop at.
    ordered = np.sort(np.column_stack([keys, np.full(len(keys), _NEVER)]), axis=1)
    # Tokens of a unit share a key, so this takes the units before the one that holds the first token too many.
    chosen = keys < ordered[np.arange(len(keys)), budgets, None]
    _top_up(chosen, keys, units, budgets)
    return chosen


def _keys(units: Units, rng: Randomness, purpose: str) -> Array:
    """Returns uint32 [rows, width]: for each token the draw of its unit's first one, or `_NEVER` if not maskable."""
    rows, width = units.first.shape
    draws = _draws(width, rng, purpose)
    first_in_flat_draws = units.first + np.arange(rows)[:, None] * draws.shape[1]
    return np.where(units.sizes > 0, draws.take(first_in_flat_draws), _NEVER)


def _draws(width: int, rng: Randomness, purpose: str) -> Array:
    """Returns random uint32 [rows, width], with one column more if the width is odd."""
    return rng.bits(purpose, (width + 1) // 2).view(np.uint32)


def _top_up(chosen: Array, keys: Array, units: Units, budgets: Array | int) -> None:
    """Adds units to `chosen`, in place and by rising key, while they fit.

    Each round adds one unit to every row that has room. A unit that was passed over never fits later, so it needs no
    mark.
    """
    room = np.asarray(budgets, np.int32) - _count_per_row(chosen)
    rows = np.flatnonzero(room > 0)
    first = np.broadcast_to(units.first, chosen.shape)
    sizes = np.broadcast_to(units.sizes, chosen.shape)
    while len(rows):
        row_units = units.take(rows)
        taken = chosen[rows]
        is_ruled_out = taken | (row_units.sizes > room[rows, None])
        candidates = keys[rows] | -is_ruled_out.astype(np.uint32)  # -1 has all bits set, and so is `_NEVER`
        best = candidates.argmin(axis=1)
        has_candidate = candidates[np.arange(len(rows)), best] != _NEVER

        # By unit rather than by key, since two units can draw the same.
        best_unit = np.where(has_candidate, first[rows, best], -1)
        chosen[rows] = taken | ((row_units.first == best_unit[:, None]) & (row_units.sizes > 0))
        room[rows] -= sizes[rows, best]
        rows = rows[has_candidate & (room[rows] > 0)]
