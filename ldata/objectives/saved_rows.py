"""The token rows that LoRA trains, in checkpoints, which may have those of other tokens than a run, or none."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ldata.common import resume
from ldata.common.errors import UserError
from ldata.modeling.backbone import Backbone

IDS_KEY = "token_rows"  # in the objective's record
_ROWS = ".trainable_tokens_delta.default"


def trained_ids(backbone: Backbone | None) -> list[int]:
    """Returns the ids of the tokens whose rows an adapter trains."""
    return backbone.adapter.token_ids if backbone and backbone.adapter else []


def ids_by_weight(objective: nn.Module) -> dict[str, list[int]]:
    """Returns the id of each row, for each weight that consists of trained rows."""
    return {name: list(layer.token_indices["default"]) for name, layer in _layers(objective).items()}


def rows_from(checkpoint: Mapping[str, Any], objective: nn.Module) -> dict[str, Tensor]:
    """Returns the objective's trained rows as the checkpoint's model had them, whether or not it trained them too."""
    recorded = checkpoint.get(resume.OBJECTIVE_KEY, {}).get(IDS_KEY, {})
    found = {}
    for name, layer in _layers(objective).items():
        ids, matrix = layer.token_indices["default"], layer.base_layer.weight
        rows = matrix[ids].detach().float().cpu()
        if (saved := checkpoint["state_dict"].get(name)) is not None:
            # Before checkpoints had a record of it, only rows that were appended to the matrix were trained.
            saved_ids = recorded.get(name, range(len(matrix) - len(saved), len(matrix)))
            if lacking := [index for index in saved_ids if index not in ids]:
                raise UserError(
                    f"The checkpoint has trained the rows of the tokens {lacking}, and this run does not. Use the "
                    "model.lora.tokens and the template of its run."
                )
            if saved.shape[1:] != rows.shape[1:]:  # another model's, which loading refuses
                continue
            rows[[ids.index(index) for index in saved_ids]] = saved.to(rows)
        found[name] = rows
    return found


def check_older_checkpoint(weights: Mapping[str, Tensor], objective: nn.Module, backbone: Backbone) -> None:
    """Refuses to resume a checkpoint from before `LoRA.tokens` with further rows, which its optimiser's state lacks."""
    if not trained_ids(backbone) or not any("lora_" in name for name in weights):
        return
    for name, weight in objective.named_parameters():
        is_of_vocabulary = name.endswith(_ROWS) or "lora_embedding" in name or _is_in_head(weight, backbone)
        if weight.requires_grad and is_of_vocabulary and (name not in weights or weights[name].shape != weight.shape):
            setting = "appended" if any(saved.endswith(_ROWS) for saved in weights) else "none"
            raise UserError(
                "This run trains rows of tokens that the checkpoint's run has kept frozen. To resume that run as it "
                f"was, set model.lora.tokens={setting}. {resume.START_AFRESH}"
            )


def _is_in_head(weight: Tensor, backbone: Backbone) -> bool:
    head = backbone.model.get_output_embeddings()
    return head is not None and any(weight is own for own in head.parameters())


def _layers(objective: nn.Module) -> dict[str, Any]:
    """Returns peft's layers of trained rows, by the name of their weight."""
    modules = objective.named_modules(remove_duplicate=False)
    return {name + _ROWS: module for name, module in modules if name.endswith(".token_adapter")}
