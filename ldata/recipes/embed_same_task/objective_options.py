"""Checks the objective's options against the base model and the tasks' losses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ldata import Pretrained, UserError, hooks_of, pipeline_of
from ldata.common import check_flag, warn
from ldata.recipes.embed_same_task.datamodule import EmbedSameTaskDataModule
from ldata.recipes.embed_same_task.loss_names import INFONCE, MARGIN_MSE
from ldata.recipes.embed_same_task.saved_settings import SavedSettings
from ldata.recipes.embed_same_task.similarities import EmbeddingOutput
from ldata.recipes.embed_same_task.template_options import AUTO


def choose_output(normalized: bool | str, base: SavedSettings, losses: Sequence[str]) -> tuple[EmbeddingOutput, str]:
    """Returns how embeddings are finished and compared, with words for where that comes from."""
    saved = base.output or EmbeddingOutput()
    by_cosine = replace(saved, similarity="cosine", unit_length=True)
    by_dot_product = replace(saved, similarity="dot", unit_length=False)
    if normalized != AUTO:
        check_flag("model.normalized", normalized)
        output, origin = by_cosine if normalized else by_dot_product, "model.normalized"
    elif losses[0] == MARGIN_MSE and not (base.output and base.output.unit_length):
        output, origin = by_dot_product, f"for {MARGIN_MSE}"
    else:
        output, origin = saved, f"from {base.name}" if base.output else "the default"
    if MARGIN_MSE in losses and output.trains_by_cosine:
        warn(
            f"{MARGIN_MSE} is trained on cosines here, which differ by at most 2. For a teacher with larger margins, "
            "set model.normalized=false."
        )
    return output, origin


def warn_if_settings_are_not_taken(model: Pretrained, data: EmbedSameTaskDataModule) -> None:
    """Warns if the model has settings, and the data has not found them because its tokenizer is from elsewhere."""
    is_same_place = data.tokenizer.origin.name == (model.adapter or model).name
    if is_same_place or pipeline_of(data).encoding_version == 1:
        return
    own = SavedSettings.read(model.adapter or model)
    if own.output and own != hooks_of(data).saved_settings():
        warn(
            f"The prompts, lengths and similarity of {own.name} are not used, since they are read where the tokenizer "
            f"is, and that is {data.tokenizer}. Give data.tokenizer.name the model's name, or set them yourself."
        )


def warn_of_options_for_other_losses(changed: Sequence[str], losses: Sequence[str]) -> None:
    """Warns of each option that the user has changed and that none of the tasks' losses uses."""
    for option in changed:
        used_by = ("cosent", "angle") if option == "cosent_scale" else (INFONCE,)
        if not any(loss in used_by for loss in losses):
            warn(f"model.{option} is not used, since it is for {' and '.join(used_by)}, which no task has.")


def check_widths(widths: Any, width: int) -> None:
    """Refuses Matryoshka widths that the embeddings do not have, and warns if their own is not among them."""
    if widths is None:
        return
    is_list = isinstance(widths, list | tuple) and len(widths) > 0
    if not is_list or not all(type(each) is int and 0 < each <= width for each in widths):
        raise UserError(f"model.mrl_dims is {widths!r}. Set it to widths up to the model's, such as [64,{width}].")
    if width not in widths:
        warn(f"model.mrl_dims lacks the model's own {width}, so whole embeddings are not trained as such.")
