"""Computes ROUGE, token F1 and exact match, from 0 to 100, as the SCROLLS benchmark does (arXiv:2201.03533)."""

import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from ldata.text.chunks import sentence_ends
from ldata.text.words import UNSPACED

SCROLLS_SCORES = {"rouge": "rouge/geometric_mean", "f1": "f1", "exact_match": "exact_match"}
"""For each metric, the entry of `average_scores` that is its score."""
SCROLLS_DATASETS = {
    "gov_report": "rouge",
    "summ_screen_fd": "rouge",
    "qmsum": "rouge",
    "narrative_qa": "f1",
    "qasper": "f1",
    "quality": "exact_match",
    "quality_hard": "exact_match",
    "contract_nli": "exact_match",
}
"""For each dataset of the SCROLLS benchmark, its metric."""
NOT_IN_SCROLLS_MEAN = "quality_hard"
"""The dataset that the benchmark's mean leaves out."""

_ROUGE_TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
# Latin text gives the tokens of rouge-score itself, which knows no other script.
_ROUGE_TOKEN = re.compile(
    rf"[a-z0-9]+|(?=\w){UNSPACED}|(?:(?!{UNSPACED})[^\W\x00-\u036f\u1e00-\u2bff\ufb00-\ufb06]|[\u0900-\u0963])+"
)
_WORD = re.compile(rf"{UNSPACED}|(?:(?!{UNSPACED})\S)+")
_ARTICLE = re.compile(r"\b(a|an|the)\b")
_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _RougeTokenizer:
    """Takes the place of rouge-score's tokenizer, so that every script is scored."""

    def tokenize(self, text: str) -> list[str]:
        return _ROUGE_TOKEN.findall(text.lower())


def score_example(prediction: str, references: Sequence[str]) -> dict[str, float]:
    """Returns the scores of one prediction, and its length. Each metric takes the reference that is best for it."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(_ROUGE_TYPES, tokenizer=_RougeTokenizer())
    best = scorer.score_multi([_sentence_lines(reference) for reference in references], _sentence_lines(prediction))
    scores = {f"rouge/{name}": 100.0 * best[name].fmeasure for name in _ROUGE_TYPES}

    predicted_words = _normalized_words(prediction)
    reference_words = [_normalized_words(reference) for reference in references]
    scores["f1"] = 100.0 * max(_f1(predicted_words, words) for words in reference_words)
    scores["exact_match"] = 100.0 if predicted_words in reference_words else 0.0
    scores["mean_prediction_length_characters"] = len(prediction)
    return scores


def average_scores(examples: Sequence[dict[str, float]]) -> dict[str, float]:
    """Returns the means of results of `score_example`, with ROUGE's geometric mean and the number of examples."""
    means = {name: fmean(example[name] for example in examples) for name in examples[0]}
    means["rouge/geometric_mean"] = (means["rouge/rouge1"] * means["rouge/rouge2"] * means["rouge/rougeL"]) ** (1 / 3)
    return {name: round(value, 4) for name, value in means.items()} | {"num_predicted": len(examples)}


def perplexity(loss: float) -> float:
    """Returns the perplexity of a mean loss in nats, capped so that it stays finite."""
    return math.exp(min(loss, 80))  # what float32 holds


def _sentence_lines(text: str) -> str:
    """Puts each sentence on a line, for rougeLsum. The splitter that rouge-score offers would download a model."""
    ends = sorted({0, len(text), *sentence_ends(text, 0, len(text))})
    return "\n".join(text[start:stop] for start, stop in pairwise(ends))


def _normalized_words(text: str) -> list[str]:
    """Returns the words in lower case, without articles and ASCII punctuation."""
    return _WORD.findall(_ARTICLE.sub(" ", text.lower().translate(_PUNCTUATION)))


def _f1(words: list[str], expected: list[str]) -> float:
    shared = (Counter(words) & Counter(expected)).total()
    return 2 * shared / (len(words) + len(expected)) if shared else 0.0
