"""The scores of generated summaries, the same while they are generated and from their files."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from statistics import fmean, stdev
from typing import Any

import numpy as np

from ldata import UserError
from ldata.common import first_line, warn
from ldata.recipes.summarize.collator import NO_TOKEN
from ldata.recipes.summarize.sample_files import SampleFolder
from ldata.text import average_scores, perplexity, score_example

_REWARD = "predicted_reward"


def predictions_of(sample: Mapping[str, Any], stop_id: int | None) -> list[dict[str, Any]]:
    """A record for each response of a query."""
    references = [text.strip() for text in sample.get("ref_texts") or [sample["ref"]]]
    predictions = []
    for text, padded in zip(sample["samples"], sample["sample_tokens"], strict=True):
        ids = [token for token in np.asarray(padded).tolist() if token != NO_TOKEN]
        stopped = len(ids) < len(padded) or ids[-1] == sample.get("stop_token", stop_id)
        record = {"prediction": text.strip(), "references": references}
        predictions.append(record | {"stopped": stopped, "tokens": max(len(ids) - stopped, 0)})
    return predictions


def reference_loss(sample: Mapping[str, Any]) -> tuple[float, int]:
    """The sum over the reference's tokens, and their count."""
    is_token = np.asarray(sample["ref_tokens"]) != NO_TOKEN
    return -float(np.asarray(sample["ref_logprobs"], np.float64)[is_token].sum()), int(is_token.sum())


def score_predictions(predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    means = average_scores([score_example(record["prediction"], record["references"]) for record in predictions])
    return {name: value for name, value in means.items() if name.startswith("rouge/")} | {
        "length": fmean(record["tokens"] for record in predictions),
        "stopped": fmean(record["stopped"] for record in predictions),
    }


def score_folder(folder: SampleFolder, num_queries: int | None) -> dict[str, float]:
    stop_id = folder.task_hparams.get("response", {}).get("truncate_token")
    predictions, losses, rewards = [], [], []
    queries = cut = 0
    for place, sample in islice(folder.records(), num_queries):
        try:
            predictions += predictions_of(sample, stop_id)
            losses += [reference_loss(sample)] if "ref_logprobs" in sample else []
            rewards += [list(map(float, sample[_REWARD]))] if _REWARD in sample else []
            if rewards and not all(map(math.isfinite, rewards[-1])):
                raise ValueError(f"its {_REWARD} is not finite")
        except KeyError as error:
            raise UserError(f"{place} has no {error}, which scoring needs. Generate the samples again.") from None
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise UserError(f"{place} is no sample record ({first_line(error)}). Generate it again.") from None
        queries, cut = queries + 1, cut + ("ref_texts" not in sample)
    if not predictions:
        raise UserError("input_path: its sample files hold no response. Generate them again.")
    if cut:
        warn(f"{cut} records have no `ref_texts`, so ROUGE goes by their `ref`, which may be cut.")
    metrics = {"rows": queries} | score_predictions(predictions) | _reward_statistics(rewards)
    if tokens := sum(count for _, count in losses):
        loss = sum(total for total, _ in losses) / tokens
        metrics |= {"loss": loss, "perplexity": perplexity(loss)}
    return metrics


def _reward_statistics(rewards: Sequence[Sequence[float]]) -> dict[str, float]:
    slots = [[own[slot] for own in rewards if slot < len(own)] for slot in range(max(map(len, rewards), default=0))]
    values = {
        "reward": [reward for own in rewards for reward in own],
        "reward_std_within_queries": [stdev(own) for own in rewards if len(own) > 1],
        "reward_std_across_queries": [stdev(slot) for slot in slots if len(slot) > 1],
    }
    return {name: fmean(numbers) for name, numbers in values.items() if numbers}
