"""Checks ldata's attention kernels in tiny models of the families that need each."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_check.models import TINY
from gpu_check.reference import FLOAT32_TOLERANCE, Outcome, is_as_exact, outcome
from ldata.modeling import kernels
from ldata.modeling.attention import Layer, choose_kernel
from ldata.modeling.devices import to_device
from ldata.modeling.segments import UNLIMITED, Segments, Window
from ldata.modeling.unpadded import Unpadded

# Each list is one pass. A single token is what a rank runs whose rows are all filler.
_LENGTHS = ([300, 171, 170, 64, 33, 2, 1], [1])
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "sliding_window": 48}
_BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_NO_SPECIAL_IDS = dict.fromkeys(f"{role}_token_id" for role in ("pad", "bos", "eos", "cls", "sep"))
FAMILIES = {
    "bert": _NO_DROPOUT | {"hidden_size": 52},  # TinyBERT's heads are 26 wide, which flash attention does not take
    "modernbert": _NO_SPECIAL_IDS,
    "mistral": _GROUPED,
    "gemma3_text": _GROUPED | _BOTH_KINDS,
    "gemma2": _GROUPED | _BOTH_KINDS | {"attn_logit_softcapping": 1.0},
}


class _SlowKernels(TorchDispatchMode):
    """Notes the calls of cuDNN's attention, and those of SDPA's math kernel, which has a softmax of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if "cudnn_attention" in str(operator) or "_safe_softmax" in str(operator):
            self.names.add(str(operator))
        return operator(*arguments, **options or {})


def against_padded(family: str, device: str, dtype: str) -> dict[str, Any]:
    """Compares the states and the gradient of texts that lie end to end with those of the eager, padded pass."""
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as an objective does
    config = transformers.AutoConfig.for_model(family, **TINY | {"initializer_range": 0.1} | FAMILIES[family])
    model = transformers.AutoModel.from_config(config).to(device)
    unpadded = Unpadded.install(model, torch.arange(200, 232))
    lengths = torch.tensor([length for each in _LENGTHS for length in each], device=device)
    is_token = torch.arange(int(lengths.max()), device=device) < lengths[:, None]
    ids = torch.randint(10, config.vocab_size, is_token.shape, device=device)
    targets = torch.randn(int(lengths.sum()), config.hidden_size, device=device)

    def end_to_end() -> Tensor:
        passes = zip(ids[is_token].split(list(map(sum, _LENGTHS))), _LENGTHS, strict=True)
        inputs = [unpadded.inputs(np.array(each)) | {"input_ids": tokens[None]} for tokens, each in passes]
        return torch.cat([model(**to_device(each, model.device), use_cache=False)[0][0] for each in inputs])

    def padded() -> Tensor:
        return model(input_ids=ids, attention_mask=is_token.long(), use_cache=False)[0][is_token]

    def run(forward: Callable[[], Tensor]) -> Outcome:
        return outcome(model, [(forward().float() - targets).square().sum(dim=1).mean()])

    precision = torch.autocast(device, getattr(torch, dtype), enabled=dtype != "float32", cache_enabled=False)
    slow = _SlowKernels()
    with precision:
        choice = unpadded.choice()
        ours = run(end_to_end)
        if choice.kernel is kernels.batched:
            with slow:
                run(end_to_end)
                model(input_ids=ids[:1], use_cache=False)  # an ordinary call without a mask, as in generation
        model.config._attn_implementation = "eager"
        theirs = run(padded)
    exact = run(padded)
    errors, padded_errors = ours.errors(exact), theirs.errors(exact)
    if dtype == "float32":
        is_right = all(error < FLOAT32_TOLERANCE for error in errors)
    else:
        is_right = all(map(is_as_exact, errors, padded_errors))
    return {
        "passed": is_right and not slow.names,
        "gradient_error": errors[1],
        "gradient_error_when_padded": padded_errors[1],
        "attention": choice.description,
        "slow_kernels": sorted(slow.names),
    }


def dropout(device: str, dtype: str) -> dict[str, Any]:
    """Reads the weights that the kernel used off its output, and checks them and the gradients against a formula.

    With one-hot values, a query's output is its row of attention weights after dropout.
    """
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)
    rate, heads, width, lengths = 0.25, 4, 64, np.array([64, 41, 23])
    on_device = torch.empty(0, device=device).device
    positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
    owners = torch.from_numpy(np.arange(len(lengths)).repeat(lengths)).to(device)
    value = torch.eye(width, device=device)[positions, None].repeat(1, heads, 1)
    states = [each.to(getattr(torch, dtype)) for each in (torch.randn_like(value), torch.randn_like(value), value)]
    of_output = torch.randn_like(states[0])
    errors, shares = [], []
    for window in (Window(UNLIMITED, UNLIMITED), Window(UNLIMITED, 0), Window(9, 9)):
        options = kernels.Options(window, None, rate, None)
        choice = choose_kernel([Layer(width, options)], on_device, states[0].dtype)
        ours = [each.clone().requires_grad_() for each in states]
        output = choice.kernel(*ours, Segments(lengths, on_device, choice.kernel), options)
        output.backward(of_output)

        query, key, value = plain = [each.detach().float().requires_grad_() for each in states]
        back = positions[:, None] - positions
        is_seen = owners[:, None] == owners
        for distance, reach in zip((back, -back), window, strict=True):
            if reach != UNLIMITED:
                is_seen = is_seen & (distance <= reach)
        is_kept = output.detach()[:, :, positions].transpose(0, 1) != 0
        scores = torch.einsum("qhw,khw->hqk", query, key).masked_fill(~is_seen, -torch.inf) / width**0.5
        expected = torch.einsum("hqk,khw->qhw", scores.softmax(dim=2) * is_kept / (1 - rate), value)
        expected.backward(of_output.float())
        pairs = [(output, expected), *((own.grad, wanted.grad) for own, wanted in zip(ours, plain, strict=True))]
        errors += [((own - wanted).norm() / wanted.norm()).item() for own, wanted in pairs]
        shares.append(1 - is_kept[:, is_seen].float().mean().item())
    tolerance = max(FLOAT32_TOLERANCE, 2 * torch.finfo(states[0].dtype).eps)
    return {
        "passed": all(error < tolerance for error in errors) and all(abs(share - rate) < 0.02 for share in shares),
        "largest_error": max(errors),
        "share_dropped": float(np.mean(shares)),
        "attention": choice.description,
    }
