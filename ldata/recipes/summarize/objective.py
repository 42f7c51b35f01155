"""The objective of `+data=summarize`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ldata.common.errors import UserError, check_int, warn
from ldata.common.randomness import Randomness, derive_key, scramble
from ldata.modeling.exports import write_settings
from ldata.modeling.generation import Sampling, generate
from ldata.modeling.head import Head
from ldata.modeling.length_groups import length_groups
from ldata.modeling.models import check_length, load_language_model
from ldata.modeling.vocabulary_loss import label_log_probabilities
from ldata.objectives.base import Batch
from ldata.objectives.language_model import LanguageModelObjective
from ldata.recipes.summarize.collator import NO_TOKEN, Context, join_responses
from ldata.recipes.summarize.datamodule import SummarizeDataModule
from ldata.recipes.summarize.sample_files import SampleWriter
from ldata.recipes.summarize.scores import predictions_of, reference_loss, score_predictions
from ldata.text.masking import IGNORED

_NO_LOGPROB = 1.0


class SummarizeObjective(LanguageModelObjective):
    """The mean cross-entropy over all reference tokens of a step; at test time, sample files and their ROUGE.

    Args:
        name: A Hub id or folder.
        temperature, top_p: How responses are drawn. With neither, generation is greedy.
        responses_per_query: Samples for each test row.
        responses_per_query_per_batch: How many of those are generated at once.
        orig_model: A second model with the same tokenizer, whose log-probabilities the sample files hold too.
        samples_dir: The folder or URL that a test writes sample files to.
        **options: See `Objective`.
    """

    _recipe = "summarize"
    _wanted_keys = ("context.tokens", "reference.tokens")
    _wanted_collators = "fixed_length"
    _data: SummarizeDataModule

    def __init__(
        self,
        name: str | os.PathLike[str],
        data: SummarizeDataModule,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        responses_per_query: int = 1,
        responses_per_query_per_batch: int = 1,
        orig_model: str | os.PathLike[str] | None = None,
        samples_dir: str | os.PathLike[str] | None = None,
        lr: float = 5e-5,
        **options: Any,
    ) -> None:
        if not isinstance(data, SummarizeDataModule):
            raise UserError("SummarizeObjective needs the data module of +data=summarize.")
        sampling = Sampling(temperature, top_p)
        check_int("model.responses_per_query", responses_per_query)
        check_int("model.responses_per_query_per_batch", responses_per_query_per_batch)
        if responses_per_query > 1 and sampling.is_greedy:
            raise UserError("Greedy responses to a query are all the same. Set model.temperature or model.top_p.")
        self._storage = data.source.storage("model.samples_dir", data.cache_dir)
        if samples_dir is not None:
            self._storage.check_writable(os.fspath(samples_dir))
        super().__init__(name, data, lr=lr, **options)
        self._sampling = sampling
        self.responses_per_query = responses_per_query
        self.responses_per_query_per_batch = responses_per_query_per_batch
        self.samples_dir = samples_dir
        self._max_new_tokens = data._response.length
        self._max_length = data._query.length + data._response.length
        self._stop_ids = [] if data._encoder.stop_id is None else [data._encoder.stop_id]
        self._check_model(self.model, "model.name")
        # Behind its head, where neither checkpoints nor optimisers find it.
        self._orig_head = None if orig_model is None else self._load_orig(orig_model)
        self._writer: SampleWriter | None = None

    def setup(self, stage: str) -> None:
        super().setup(stage)
        asks_for_samples = not self._sampling.is_greedy or self._orig_head or self._data.num_queries
        if stage == "fit" and asks_for_samples and not self._data.steps_per_epoch("test"):
            warn(
                "There is no test split, so training generates nothing. Set data.split.test, or run ldata.evaluate "
                "afterwards, which then generates from the validation rows."
            )

    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        return score_predictions(predictions)

    def export(self, folder: str | os.PathLike[str]) -> None:
        self._export_model(Path(folder), chat_template=None)
        write_settings(Path(folder), self._recipe, {"template": self._data._template()})

    def on_test_epoch_start(self) -> None:
        super().on_test_epoch_start()
        self._writer = None if self.samples_dir is None else SampleWriter(self.samples_dir, self._storage)
        if self._orig_head:
            self._orig_head.model.to(self.device)

    def on_test_epoch_end(self) -> None:
        if self._writer:
            self._writer.publish(self.global_rank, self.trainer.world_size)
        super().on_test_epoch_end()  # gathers from all ranks, which have thus published
        if self._writer and self.trainer.is_global_zero:
            queries = len(self.predictions) // self.responses_per_query
            self._writer.finish_folder(queries, self._hparams_of_samples(), self._data._task_settings())
        self._writer = None

    def _predict(self, batch: Batch, rows: list[int]) -> list[list[dict[str, Any]]]:
        context: Any = {key: value[rows] for key, value in batch["context"].items()}
        references, row_ids = batch["reference"]["tokens"][rows], batch["row_ids"][rows].cpu().numpy()
        responses, logprobs = self._sample(context, row_ids)
        arrays = {
            "context_tokens": context["tokens"],
            "sample_tokens": responses,
            "logprobs": logprobs,
            "ref_tokens": references,
            "ref_logprobs": self._logprobs(self._head, context, references),
        }
        if "attention_mask" in context:
            arrays["context_mask"] = context["attention_mask"]
        if self._orig_head:
            each = [self._logprobs(self._orig_head, context, tokens) for tokens in responses.unbind(dim=1)]
            arrays["orig_logprobs"] = torch.stack(each, dim=1)
            arrays["orig_ref_logprobs"] = self._logprobs(self._orig_head, context, references)
        on_host = {key: value.cpu().numpy() for key, value in arrays.items()}

        predictions = []
        for index, row in enumerate(rows):
            sample = self._with_texts({key: value[index] for key, value in on_host.items()})
            sample |= {"ref_texts": batch["reference"]["all_texts"][row], "row_id": row_ids[index]}
            sample["stop_token"] = self._data._encoder.stop_id
            if "extra_fields" in batch:
                sample["extra_fields"] = batch["extra_fields"][row]
            if self._writer:
                self._writer.add(sample)
            self._add_to_totals({"loss": self._totals.new_tensor(reference_loss(sample)).unbind()})
            predictions.append(predictions_of(sample, self._data._encoder.stop_id))
        return predictions

    def _sample(self, context: Context, row_ids: np.ndarray) -> tuple[Tensor, Tensor]:
        """[queries, responses, length] tokens and log-probabilities. A row draws the same in any batch."""
        ids = context["tokens"]
        mask, order = context.get("attention_mask", torch.ones_like(ids)).sort(dim=1, stable=True)
        ids, mask = (values[:, -int(mask.sum(dim=1).max()) :] for values in (ids.gather(1, order), mask))
        rng = Randomness(scramble(derive_key(self._data.seed, "samples"), row_ids))
        tokens, logprobs = list[Tensor](), list[Tensor]()
        for first in range(0, self.responses_per_query, self.responses_per_query_per_batch):
            numbers = range(self.responses_per_query)[first : first + self.responses_per_query_per_batch]
            draws = np.concatenate([rng.uniform(f"response {number}", self._max_new_tokens) for number in numbers])
            prompts = (values.repeat(len(numbers), 1) for values in (ids, mask))
            new = generate(self.model, *prompts, **self._generation_limits(), sampling=self._sampling, draws=draws)
            tokens += new.tokens.masked_fill(~new.is_token, NO_TOKEN).chunk(len(numbers))
            logprobs += new.logprobs.masked_fill(~new.is_token, _NO_LOGPROB).chunk(len(numbers))
        return torch.stack(tokens, dim=1), torch.stack(logprobs, dim=1)

    def _logprobs(self, head: Head, context: Context, responses: Tensor) -> Tensor:
        inputs = join_responses(context, responses)
        labels = pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED)
        everywhere = torch.zeros_like(labels, dtype=torch.float32)
        for rows, length in length_groups(inputs["attention_mask"].sum(dim=1), self.micro_batch_tokens, self.device):
            own, values = labels[rows, :length], everywhere[rows, :length]
            part = {"input_ids": inputs["input_ids"][rows, :length], "use_cache": False}
            features = head.features(part, lambda hidden, own=own: hidden[own != IGNORED])  # type: ignore[misc]
            values[own != IGNORED] = label_log_probabilities(features, head.projection, own[own != IGNORED])
            everywhere[rows, :length] = values
        padding = torch.full_like(responses, _NO_LOGPROB, dtype=torch.float32)
        return padding.masked_scatter(responses != NO_TOKEN, everywhere[labels != IGNORED])

    def _with_texts(self, sample: dict[str, Any]) -> dict[str, Any]:
        def response(padded: np.ndarray) -> str:
            ids = padded[padded != NO_TOKEN].tolist()
            return self._data.tokenizer.decode(ids[:-1] if ids and ids[-1] in self._stop_ids else ids)

        seen = sample["context_tokens"][sample["context_mask"] > 0 if "context_mask" in sample else ...]
        texts = {"context": self._data.tokenizer.decode(seen.tolist()), "ref": response(sample["ref_tokens"])}
        return texts | {"samples": list(map(response, sample["sample_tokens"]))} | sample

    def _prepared(self, batch: Batch) -> Batch:
        inputs = join_responses(batch["context"], batch["reference"]["tokens"])
        del inputs["attention_mask"]  # what it would hide comes last, where a causal model does not look
        return super()._prepared(inputs | {"row_ids": batch["row_ids"]})

    def _check_model(self, model: Any, option: str) -> None:
        if model.config.is_encoder_decoder:
            raise UserError(
                f"{option}: {model.name_or_path} is an encoder-decoder, and this recipe trains causal models. Choose "
                "one, such as distilbert/distilgpt2, or use +data=instruct."
            )
        check_length(model, "data.query.length", self._data._query.length)
        check_length(model, "data.query.length plus data.response.length", self._max_length)

    def _load_orig(self, name: str | os.PathLike[str]) -> Head:
        model = load_language_model(name, None, self._weights_dtype, "model.orig_model").eval().requires_grad_(False)
        self._check_model(model, "model.orig_model")
        if model.config.vocab_size != self.model.config.vocab_size:
            raise UserError(
                f"model.orig_model: {name} has another vocabulary than model.name. Choose one of its family."
            )
        return Head(model, {"input_ids": self._example_ids})

    def _hparams_of_samples(self) -> dict[str, Any]:
        names = {"model": self.model.name_or_path, "orig_model": self._orig_head and self._orig_head.model.name_or_path}
        return names | {
            "step": self.global_step,
            "seed": self._data.seed,
            "responses_per_query": self.responses_per_query,
            **asdict(self._sampling),
        }
