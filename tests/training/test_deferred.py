"""A model whose layers stay in their files computes, changes and saves as one that is loaded whole."""

import copy
import weakref

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from ldata.modeling import load_language_model, load_masked_lm, loading_onto, saving
from ldata.modeling.deferred import Deferred, computed, defer
from ldata.modeling.deferred_loading import layers_to_shard, matrices_of
from tests.support import WORDPIECE, exported_weights, shared_tokenizer

IDS = torch.arange(100, 112)[None]
STEPS = {
    "transpose": lambda tensor: tensor.t(),
    "rows": lambda tensor: tensor[1:],
    "half of the columns": lambda tensor: tensor.chunk(2, dim=1)[-1],
    "cast": lambda tensor: tensor.double(),
    "copy": copy.deepcopy,
    "contiguous": lambda tensor: tensor.contiguous(),
    "product": lambda tensor: tensor @ tensor.t(),
    "stack": lambda tensor: torch.cat([tensor, 2 * tensor]),
    "scale in place": lambda tensor: tensor.mul_(3),
    "add a real one in place": lambda tensor: tensor.add_(torch.ones(tensor.shape)),
    "zero a row": lambda tensor: (tensor[:1].zero_(), tensor)[1],
    "draw": lambda tensor: tensor.normal_(),
    "assign": lambda tensor: (setattr(tensor, "data", tensor.data + 1), tensor)[1],
}


@given(st.lists(st.sampled_from(list(STEPS)), max_size=6))
def test_any_chain_of_operations_gives_what_it_gives_on_a_real_tensor(names):
    start = torch.arange(63.0).view(9, 7) / 10
    results = []
    for first in (start.clone(), defer(start.clone, start)):
        torch.manual_seed(0)
        chain = [first]
        for name in names:
            chain.append(STEPS[name](chain[-1]))
        results.append([*computed(chain), torch.rand(1)])  # the earlier ones show what has changed through views
    torch.testing.assert_close(*results)


def deferred(load, *arguments):
    with loading_onto(torch.device("cpu"), defers_layers=True):
        return load(*arguments)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """transformers joins the experts' matrices when it loads them, and parts them again when it saves."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=200, num_hidden_layers=3, num_local_experts=3, **sizes)
    folder = tmp_path_factory.mktemp("mixtral")
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(folder, max_shard_size="20KB")
    return folder


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bart", "experts"])
def test_a_deferred_model_computes_and_saves_as_the_whole_one(family, tiny_model, experts, tmp_path, monkeypatch):
    folder = experts if family == "experts" else tiny_model(family, head=True)
    whole, lazy = load_language_model(folder, 0, "float32"), deferred(load_language_model, folder, 0, "float32")
    in_layers = {weight for layer in layers_to_shard(lazy) for weight in matrices_of(layer)}
    assert in_layers
    assert {weight for weight in lazy.parameters() if isinstance(weight, Deferred)} == in_layers
    torch.testing.assert_close(dict(lazy.named_buffers()), dict(whole.named_buffers()))
    torch.testing.assert_close(lazy(IDS, labels=IDS).logits, whole(IDS, labels=IDS).logits, rtol=0, atol=1e-6)

    monkeypatch.setattr(saving, "_SMALLEST_PIECE", 1)
    saving.save_model(whole, tmp_path / "whole")
    saving.save_model(lazy, tmp_path / "pieces")
    assert len(list((tmp_path / "pieces").glob("*.safetensors"))) > 1
    torch.testing.assert_close(exported_weights(tmp_path / "pieces"), exported_weights(tmp_path / "whole"))
    torch.testing.assert_close(type(whole).from_pretrained(tmp_path / "pieces").state_dict(), whole.state_dict())


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_random_weights_are_those_of_one_process(family, tiny_model):
    arguments = (tiny_model(family, head=True), 0, "float32", shared_tokenizer(WORDPIECE))
    torch.manual_seed(1)
    whole = load_masked_lm(*arguments)
    torch.manual_seed(1)
    lazy = deferred(load_masked_lm, *arguments)
    assert any(isinstance(weight, Deferred) for weight in lazy.parameters())
    torch.testing.assert_close(computed(lazy.state_dict()), whole.state_dict(), rtol=0, atol=0)


def test_a_graph_keeps_no_values_of_a_deferred_weight():
    read = []

    def compute():
        values = torch.ones(3, 3)
        read.append(weakref.ref(values.untyped_storage()))
        return values

    layer = torch.nn.Linear(3, 3, bias=False)
    layer.weight = torch.nn.Parameter(defer(compute, layer.weight))
    inputs = torch.ones(2, 3, requires_grad=True)
    loss = layer(inputs).sum()
    assert [reference() for reference in read] == [None]
    loss.backward()
    assert inputs.grad.tolist() == [[3.0] * 3] * 2
