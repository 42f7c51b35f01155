"""RetroMAE's enhanced decoder, which rebuilds a text from its sentence vector and the tokens left visible."""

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
            self.attention_dropout = config.attention_dropout
            dropout = config.mlp_dropout
            activation = config.hidden_activation
            eps = config.norm_eps
        else:
            self.attention_dropout = config.attention_probs_dropout_prob
            dropout = config.hidden_dropout_prob
            activation = config.hidden_act
            eps = config.layer_norm_eps

        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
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
        text_indices: Tensor,
        groups: LengthGroups,
        visible: Sequence[Mapping[str, Tensor]],
        wanted: Tensor,
    ) -> Tensor:
        """Returns [wanted tokens, width]: the decoder's output, for texts that lie end to end.

        Args:
            encoder: The base model, whose embedding block the decoder shares.
            sentences: [texts, width], the encoder's last state at position 0.
            ids: [tokens], the true ids.
            positions: [tokens], each token's position in its text: [0, 1, 2, 0, 1] for texts of 3 and 2 tokens.
            text_indices: [tokens], the index of each token's text: [0, 0, 0, 1, 1] for those.
            groups: The texts in groups of similar lengths, each of which goes through attention as padded rows.
            visible: For each of the `groups`, its masks as a batch holds them.
            wanted: The indices of the tokens whose output is needed.
        """
        sentence_of_token = sentences.index_select(0, text_indices)
        embedding_inputs = {}
        if not self.is_rotary:
            embedding_inputs["position_ids"] = positions[None] + first_position(encoder)
            embedding_inputs["token_type_ids"] = torch.zeros_like(ids)[None]

        # Both streams are [tokens, width]. The content is the embedded text, with the sentence vector at position 0.
        token_embeddings = encoder.embeddings(input_ids=ids[None], **embedding_inputs)[0]
        content_stream = sentence_of_token.where(positions[:, None] == 0, token_embeddings)
        query_stream = encoder.embeddings(inputs_embeds=sentence_of_token[None], **embedding_inputs)[0]
        # The encoder may be frozen in half precision, and the decoder is trained.
        content_stream, query_stream = (stream.to(self.query.weight.dtype) for stream in (content_stream, query_stream))

        query = self._split_heads(self.query(query_stream))
        key = self._split_heads(self.key(content_stream))
        value = self._split_heads(self.value(content_stream))
        if self.is_rotary:
            query, key = _rotated(encoder, query, key, positions)
        inputs_of_groups = zip(groups.split(query), groups.split(key), groups.split(value), visible, strict=True)
        outputs_of_groups = [self._attend(*inputs) for inputs in inputs_of_groups]
        attended = groups.join(outputs_of_groups).flatten(1).index_select(0, wanted)

        # The residual is the query stream. That of the content would hold the answer.
        residual = query_stream.index_select(0, wanted)
        states = self.attention_norm(residual + self.dropout(self.output(attended)))
        return self.output_norm(states + self.dropout(self.feed_forward(states)))

    def _split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(1, (self.heads, -1))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, masks: Mapping[str, Tensor]) -> Tensor:
        """Returns [rows, length, heads, head width], given one group's inputs as [rows, heads, length, head width]."""
        # Position 0 has no label, and without a closing token it may see nothing, which some kernels answer with NaN.
        visible = decoder_attention_mask(masks).clone()
        visible[:, 0, 0].fill_(True)
        dropout = self.attention_dropout if self.training else 0.0
        attended = nn.functional.scaled_dot_product_attention(query, key, value, visible[:, None], dropout)
        return attended.transpose(1, 2)


def _rotated(encoder: Any, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the queries and keys, each [tokens, heads, head width], with ModernBERT's rotary positions applied."""
    from transformers.models.modernbert.modeling_modernbert import apply_rotary_pos_emb

    cos, sin = encoder.rotary_emb(query.float(), positions[None], encoder.config.layer_types[0])
    return apply_rotary_pos_emb(query, key, cos[0], sin[0], unsqueeze_dim=1)
