"""RetroMAE in its plain form: one padded pass, and logits at every position of both streams.

It trains on ldata's batches, so that the comparison is of the step alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from transformers import BertConfig, BertForMaskedLM, get_linear_schedule_with_warmup
from transformers.activations import ACT2FN

import ldata
from peers.job import LEARNING_RATE, NO_BERT_DROPOUT, WARMUP, Figures, Job
from peers.sides.ldata_data import prepared
from peers.sides.ldata_training import build, fit


def train(job: Job, overrides: Sequence[str]) -> Figures:
    data, seconds = prepared(job, "retromae", overrides)
    module = PlainRetroMAE(BertForMaskedLM.from_pretrained(job.model, **(NO_BERT_DROPOUT if job.check else {})))
    if job.check:
        weights = build(ldata.RetroMAEObjective, job, data).state_dict()
        module.decoder.load_state_dict({name: weights[f"decoder.{name}"] for name in module.decoder.state_dict()})
    return fit(job, module.train(), data) | {"prepare": seconds}


class PlainRetroMAE(LightningModule):
    def __init__(self, model: BertForMaskedLM) -> None:
        super().__init__()
        self.model, self.decoder = model, _Decoder(model.config)

    def training_step(self, batch: dict[str, Tensor], _: int) -> Tensor:
        inputs = {key: batch[f"encoder_{key}"] for key in ("input_ids", "attention_mask", "labels")}
        encoded = self.model(**inputs, output_hidden_states=True)
        sentence, embed = encoded.hidden_states[-1][:, :1], self.model.bert.embeddings
        content = torch.cat([sentence, embed(input_ids=batch["decoder_input_ids"])[:, 1:]], dim=1)
        queries = embed(inputs_embeds=sentence.expand_as(content))
        logits = self.model.cls(self.decoder(queries, content, ldata.decoder_attention_mask(batch)))
        return encoded.loss + nn.functional.cross_entropy(logits.flatten(0, 1), batch["decoder_labels"].flatten())

    def configure_optimizers(self) -> Any:
        # Fused, as under the transformers `Trainer` that the original uses.
        optimizer = torch.optim.AdamW(self.parameters(), LEARNING_RATE, weight_decay=0.0, fused=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = get_linear_schedule_with_warmup(optimizer, int(WARMUP * steps), steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class _Decoder(nn.Module):
    """One post-norm layer. Its weights have the names that they have in ldata's checkpoints."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config, width, inner = config, config.hidden_size, config.intermediate_size
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.feed_forward = nn.Sequential(nn.Linear(width, inner), ACT2FN[config.hidden_act], nn.Linear(inner, width))
        self.attention_norm, self.output_norm = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, queries: Tensor, content: Tensor, visible: Tensor) -> Tensor:
        projected = self.query(queries), self.key(content), self.value(content)
        by_head = [each.unflatten(2, (self.config.num_attention_heads, -1)).transpose(1, 2) for each in projected]
        mask = torch.where(visible, 0.0, torch.finfo(queries.dtype).min)[:, None]
        attended = nn.functional.scaled_dot_product_attention(*by_head, mask, self.config.attention_probs_dropout_prob)
        states = self.attention_norm(queries + self.dropout(self.output(attended.transpose(1, 2).flatten(2))))
        return self.output_norm(states + self.dropout(self.feed_forward(states)))
