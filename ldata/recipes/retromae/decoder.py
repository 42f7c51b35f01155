"""RetroMAE's enhanced decoder."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ldata.modeling import LengthGroups, first_position
from ldata.recipes.retromae.visibility import decoder_attention_mask


class EnhancedDecoder(nn.Module):
    """One post-norm transformer layer whose queries know the sentence vector and their position, but no token.

    BERT's embedding block adds the position. ModernBERT's adds none, so there the decoder rotates its queries and keys
    as the encoder's first layer does.
    """

    def __init__(self, config: Any) -> None:
        from transformers.activations import ACT2FN

        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.is_rotary = config.model_type == "modernbert"
        if self.is_rotary:
            self.attention_dropout, dropout = config.attention_dropout, config.mlp_dropout
            activation, eps = config.hidden_activation, config.norm_eps
        else:
            self.attention_dropout, dropout = config.attention_probs_dropout_prob, config.hidden_dropout_prob
            activation, eps = config.hidden_act, config.layer_norm_eps
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.attention_norm = nn.LayerNorm(width, eps=eps)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, config.intermediate_size),
            ACT2FN[activation],
            nn.Linear(config.intermediate_size, width),
        )
        self.output_norm = nn.LayerNorm(width, eps=eps)
        self.dropout = nn.Dropout(dropout)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=config.initializer_range)
                nn.init.zeros_(module.bias)

    def forward(
        self,
        encoder: Any,
        sentences: Tensor,
        *,
        ids: Tensor,
        positions: Tensor,
        owners: Tensor,
        groups: LengthGroups,
        visible: Sequence[Mapping[str, Tensor]],
        wanted: Tensor,
    ) -> Tensor:
        """[wanted tokens, width], for texts that lie end to end.

        Args:
            encoder: The base model, whose embedding block the decoder shares.
            sentences: [texts, width], the encoder's last state at position 0.
            ids, positions, owners: For each token its true id, its position, and the index of its text.
            visible: For each of the `groups`, its masks as a batch holds them.
            wanted: Indices of tokens.
        """
        sentences = sentences.index_select(0, owners)
        places = {}
        if not self.is_rotary:
            places["position_ids"] = positions[None] + first_position(encoder)
            places["token_type_ids"] = torch.zeros_like(ids)[None]
        content = sentences.where(positions[:, None] == 0, encoder.embeddings(input_ids=ids[None], **places)[0])
        queries = encoder.embeddings(inputs_embeds=sentences[None], **places)[0]
        projected = (self.query(queries), self.key(content), self.value(content))
        query, key, value = (each.unflatten(1, (self.heads, -1)) for each in projected)
        if self.is_rotary:
            query, key = _rotated(encoder, query, key, positions)
        by_group = zip(*map(groups.split, (query, key, value)), visible, strict=True)
        attended = groups.join([self._attend(*group) for group in by_group]).flatten(1).index_select(0, wanted)
        # The residual is the query stream. That of the content would hold the answer.
        states = self.attention_norm(queries.index_select(0, wanted) + self.dropout(self.output(attended)))
        return self.output_norm(states + self.dropout(self.feed_forward(states)))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, masks: Mapping[str, Tensor]) -> Tensor:
        # Position 0 has no label, and without a closing token it may see nothing, which some kernels answer with NaN.
        visible = decoder_attention_mask(masks).clone()
        visible[:, 0, 0].fill_(True)
        rate = self.attention_dropout if self.training else 0.0
        return nn.functional.scaled_dot_product_attention(query, key, value, visible[:, None], rate).transpose(1, 2)


def _rotated(encoder: Any, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Applies ModernBERT's rotary positions to [tokens, heads, width]."""
    from transformers.models.modernbert.modeling_modernbert import apply_rotary_pos_emb

    cos, sin = encoder.rotary_emb(query.float(), positions[None], encoder.config.layer_types[0])
    return apply_rotary_pos_emb(query, key, cos[0], sin[0], unsqueeze_dim=1)
