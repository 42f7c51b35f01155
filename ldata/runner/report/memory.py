"""Estimates the memory of a rank for the preview, from the model's config alone."""

from typing import Any

import torch
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf
from torch._subclasses import FakeTensorMode

from ldata.common.errors import UserError, check_number
from ldata.common.hooks import hooks_of
from ldata.common.pretrained import Pretrained
from ldata.modeling import memory
from ldata.modeling.adapters import inject_adapter
from ldata.modeling.backbone import Backbone
from ldata.modeling.deferred import replace_weights
from ldata.modeling.deferred_loading import layers_to_shard, matrices_of
from ldata.modeling.four_bits import BYTES_PER_WEIGHT, FOUR_BITS, linear_layers
from ldata.modeling.lora import LoRA, weights_dtype
from ldata.modeling.models import build_without_weights
from ldata.modeling.probes import MODEL_ERRORS
from ldata.modeling.vocabulary_loss import buffer_bytes
from ldata.objectives.by_token import TokenObjective
from ldata.objectives.sizing import SetUp, measure_activations
from ldata.objectives.strategies import check_can_be_sharded
from ldata.runner.config import build
from ldata.sharding.strategy import count_shards

_PROBE_LENGTH = 64


def estimate_memory(config: DictConfig, longest_row: int) -> dict[str, Any] | None:
    """Returns what a rank holds in a step on its longest row, as JSON values. Without a model's config it returns None.

    It is for a GPU unless `trainer.accelerator` is cpu, since previews are often made on a machine that has none.
    """
    if config.get("gpu_gb") is not None:
        check_number("gpu_gb", config.gpu_gb, 1)
    device = torch.device("cpu" if config.trainer.get("accelerator") == "cpu" else "cuda")
    set_up = _set_up_of(config, device)
    with torch.device("meta"):
        model = _model_of(config, set_up.lora)
        if model is None:
            return None
        quantised = sum(layer.weight.numel() for layer in linear_layers(model))
        head = model.get_output_embeddings()
        loss_buffers = buffer_bytes(head, device) if isinstance(head, torch.nn.Linear) else 0
        weights = sum(weight.numel() for weight in model.parameters())
        if set_up.lora:
            inject_adapter(model, set_up.lora)
        fixed = set_up.fixed_bytes(model, device, loss_buffers)
        if weights_dtype(set_up.lora) == FOUR_BITS:
            fixed["weights"] -= int((2 - BYTES_PER_WEIGHT) * quantised)
    with FakeTensorMode(allow_non_fake_inputs=True):
        activations = _activations_of(model, set_up)

    capacity = _capacity(config, device)
    estimate = memory.MemoryEstimate(device, capacity or 0, fixed, activations or memory.Activations(per_token=0))
    needed = estimate.peak(longest_row)
    kept = {f"activations of {longest_row:,} tokens": needed - sum(fixed.values())} if activations else {}
    return {
        "set_up": f"{weights / 1e6:,.0f} million weights, {set_up}",
        "parts": {name: size for name, size in (fixed | kept).items() if size},
        "bytes": needed,
        "capacity": capacity,
        "advice": set_up.ways_to_save_memory() if capacity and needed > capacity else None,
    }


def _set_up_of(config: DictConfig, device: torch.device) -> SetUp:
    trainer = config.trainer
    devices = trainer.get("devices", 1)
    if OmegaConf.is_list(devices):
        devices = len(devices)
    elif not isinstance(devices, int) or devices < 1:
        devices = max(torch.cuda.device_count(), 1)
    nodes = trainer.get("num_nodes", 1)
    shards = OmegaConf.select(trainer, "strategy.shards") if OmegaConf.is_dict(trainer.get("strategy")) else None
    lora = build(config, "model.lora") if OmegaConf.is_dict(config.model.get("lora")) else None
    optimizer = build(config, "optimizer")
    if shards is not None:
        check_can_be_sharded(lora, optimizer)
    return SetUp(
        precision=trainer.get("precision") or ("32-true" if device.type == "cpu" else "bf16-mixed"),
        ranks=devices * nodes,
        shards=None if shards is None else count_shards(shards, devices, nodes),
        lora=lora,
        optimizer_states=hooks_of(optimizer).states_per_weight(),
        recomputes=bool(config.model.get("gradient_checkpointing")),
        compiles=bool(config.model.get("compile")),
    )


def _model_of(config: DictConfig, lora: LoRA | None) -> Any:
    settings: Any = OmegaConf.to_container(config.model, resolve=False)
    if not settings.get("name"):
        return None
    options = {key: settings[key] for key in ("revision", "trust_remote_code", "from_pretrained") if key in settings}
    target = get_object(settings["_target_"])
    has_head = isinstance(target, type) and issubclass(target, TokenObjective)
    try:
        pretrained = Pretrained.of({"name": config.model.name, **options}).base(lora.base if lora else None)
        return build_without_weights(pretrained, weights_dtype(lora), with_head=has_head)
    except UserError:  # the data can be looked at with a tokenizer alone, and training will say what is wrong
        return None


def _activations_of(model: Any, set_up: SetUp) -> memory.Activations | None:
    """Returns None for a model that cannot run without values, as one that routes tokens to experts."""
    backbone = Backbone(model)
    if set_up.recomputes:
        backbone.recompute_activations()
    is_mixed = set_up.precision == "bf16-mixed"
    # Sharded layers are gathered in that type, so that autocast keeps no copies.
    cast = {matrix for layer in layers_to_shard(model) for matrix in matrices_of(layer) if is_mixed and set_up.shards}
    # Autocast and the attention kernels act on fake tensors as on real ones, and not on the meta device.
    replace_weights(
        model, lambda weight: torch.empty(weight.shape, dtype=torch.bfloat16 if weight in cast else weight.dtype)
    )
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))

    def probe(rows: int) -> int:
        ids = torch.ones(rows, _PROBE_LENGTH, dtype=torch.int64)
        inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed, cache_enabled=False):
            model.base_model(**inputs, use_cache=False)
        return ids.numel()

    try:
        return measure_activations(model, probe, backbone)
    except MODEL_ERRORS:
        return None


def _capacity(config: DictConfig, device: torch.device) -> int | None:
    if config.get("gpu_gb") is not None:
        return memory.usable_gpu_bytes(int(config.gpu_gb * 2**30))
    if device.type == "cuda" and torch.cuda.is_available():
        return memory.usable_gpu_bytes(torch.cuda.get_device_properties(0).total_memory)
    return None
