"""RetroMAE's enhanced decoder."""

from typing import Any

import torch
from torch import Tensor, nn


class EnhancedDecoder(nn.Module):
    """One post-norm transformer layer whose queries know the sentence vector and their position, but no token."""

    def __init__(self, config: Any) -> None:
        from transformers.activations import ACT2FN

        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.attention_dropout = config.attention_probs_dropout_prob
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.attention_norm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, config.intermediate_size),
            ACT2FN[config.hidden_act],
            nn.Linear(config.intermediate_size, width),
        )
        self.output_norm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=config.initializer_range)
                nn.init.zeros_(module.bias)

    def forward(self, embeddings: nn.Module, sentence: Tensor, ids: Tensor, visible: Tensor, wanted: Tensor) -> Tensor:
        """[wanted positions, width].

        Args:
            embeddings: The encoder's own embedding block.
            sentence: [rows, width], the encoder's last state at position 0.
            ids: [rows, length], uncorrupted.
            visible: bool [rows, length, length].
            wanted: bool [rows, length].
        """
        sentence = sentence[:, None]
        content = torch.cat([sentence, embeddings(input_ids=ids)[:, 1:]], dim=1)
        queries = embeddings(inputs_embeds=sentence.expand_as(content))
        # Position 0 has no label, and without a closing token it may see nothing, which some kernels answer with NaN.
        visible = visible.clone()
        visible[:, 0, 0] = True
        attended = nn.functional.scaled_dot_product_attention(
            self._by_head(self.query(queries)),
            self._by_head(self.key(content)),
            self._by_head(self.value(content)),
            attn_mask=visible[:, None],
            dropout_p=self.attention_dropout if self.training else 0.0,
        )
        # The residual is the query stream. That of the content would hold the answer.
        attended = self.output(attended.transpose(1, 2)[wanted].flatten(1))
        states = self.attention_norm(queries[wanted] + self.dropout(attended))
        return self.output_norm(states + self.dropout(self.feed_forward(states)))

    def _by_head(self, states: Tensor) -> Tensor:
        return states.unflatten(2, (self.heads, -1)).transpose(1, 2)
