"""RetroMAE's enhanced decoder."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ldata.recipes.retromae.visibility import decoder_attention_mask
from ldata.training.unpadded import Segments


class EnhancedDecoder(nn.Module):
    """One post-norm transformer layer whose queries know the sentence vector and their position, but no token."""

    def __init__(self, config: Any, first_position: int) -> None:
        from transformers.activations import ACT2FN

        super().__init__()
        width = config.hidden_size
        self.first_position = first_position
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

    def forward(
        self,
        embeddings: nn.Module,
        sentences: Tensor,
        *,
        ids: Tensor,
        positions: Tensor,
        owners: Tensor,
        segments: Segments,
        visible: Sequence[Mapping[str, Tensor]],
        wanted: Tensor,
    ) -> Tensor:
        """[wanted tokens, width], for texts that lie end to end.

        Args:
            embeddings: The encoder's own embedding block.
            sentences: [texts, width], the encoder's last state at position 0.
            ids, positions, owners: For each token its true id, its position, and the index of its text.
            visible: For each group of `segments`, its masks as a batch holds them.
            wanted: Indices of tokens.
        """
        sentences = sentences.index_select(0, owners)
        places = {"position_ids": positions[None] + self.first_position, "token_type_ids": torch.zeros_like(ids)[None]}
        content = sentences.where(positions[:, None] == 0, embeddings(input_ids=ids[None], **places)[0])
        queries = embeddings(inputs_embeds=sentences[None], **places)[0]
        projected = (self.query(queries), self.key(content), self.value(content))
        groups = zip(*(segments.split(each.unflatten(1, (self.heads, -1))) for each in projected), visible, strict=True)
        attended = segments.join([self._attend(*group) for group in groups]).flatten(1).index_select(0, wanted)
        # The residual is the query stream. That of the content would hold the answer.
        states = self.attention_norm(queries.index_select(0, wanted) + self.dropout(self.output(attended)))
        return self.output_norm(states + self.dropout(self.feed_forward(states)))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, masks: Mapping[str, Tensor]) -> Tensor:
        # Position 0 has no label, and without a closing token it may see nothing, which some kernels answer with NaN.
        visible = decoder_attention_mask(masks).clone()
        visible[:, 0, 0].fill_(True)
        rate = self.attention_dropout if self.training else 0.0
        return nn.functional.scaled_dot_product_attention(query, key, value, visible[:, None], rate).transpose(1, 2)
