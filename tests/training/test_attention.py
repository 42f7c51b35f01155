"""Each kernel against the padded, eager pass of transformers, and the choice among them."""

import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import ldata
from ldata.modeling import attention, kernels
from ldata.modeling.attention import Layer, choose_kernel
from ldata.modeling.kernels import Options
from ldata.modeling.segments import UNLIMITED, Segments, Window
from ldata.modeling.unpadded import Unpadded, _longest_text, describe_attention
from tests import flash_stand_in, support
from tests.ranks import run_on_two_ranks
from tests.recorded_steps import RECORDING, errors_against_padded
from tests.support import loss_and_gradients, own_terms, write_rows
from tests.tiny_models import SIZE, WINDOWED

CPU, GPU = torch.device("cpu"), torch.device("cuda")
ORDINARY_IDS = torch.arange(200, 232)


def objective_and_batch(folder, model, **options):
    """Returns them for texts of unequal lengths, which are all longer than the tiny models' windows."""
    shared = {"split": ldata.NoSplit(), "sampler": ldata.SequentialSampler()}
    if type(transformers.AutoConfig.from_pretrained(model)) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        rows = [{"text": f"{row['text']} And so it goes on for a while."} for row in support.corpus_rows(6, 5)]
        data = ldata.BertCorpusDataModule(write_rows(folder / "a.jsonl", rows), model, **shared)
        return ldata.MaskedLMObjective(model, data, **options), data.batch_at(0)
    source = write_rows(folder / "a.jsonl", support.instruct_rows(6))
    data = ldata.InstructDataModule(source, model, max_length=512, **shared)
    return ldata.InstructObjective(model, data, **options), data.batch_at(0)


def padded(objective, batch):
    """Returns the loss and the gradients of the model's own pass, with its own attention and masks."""
    objective.model.set_attn_implementation("eager")
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "labels")}
    return loss_and_gradients(objective, [objective.model(**inputs).loss])


def in_bf16(terms):
    with torch.autocast("cpu", torch.bfloat16):
        return list(terms)


def gradient_error(result, exact):
    own, wanted = (torch.cat([each.flatten() for each in gradients.values()]) for _, gradients in (result, exact))
    return (own - wanted).norm() / wanted.norm()


@pytest.mark.parametrize("architecture", ["modernbert", "gemma3_text", "mistral", "windowed_gemma2"])
def test_windows_and_soft_caps_need_no_padding(tmp_path, tiny_model, architecture):
    objective, batch = objective_and_batch(tmp_path, tiny_model(architecture, head=True))
    assert batch["attention_mask"].sum(dim=1).min() > 10
    own = loss_and_gradients(objective, own_terms(objective, batch))
    assert objective.backbone().tokens.computed == objective.backbone().tokens.real
    torch.testing.assert_close(own, padded(objective, batch), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("architecture", ["bert", "modernbert", "gemma3_text", "mistral"])
def test_the_flash_path_is_as_exact_as_a_padded_pass_in_bf16(tmp_path, tiny_model, architecture):
    objective, batch = objective_and_batch(tmp_path, tiny_model(architecture, head=True), dropout=0)
    with flash_stand_in.installed() as calls:
        own = loss_and_gradients(objective, in_bf16(own_terms(objective, batch)))
    layers = objective.model.config.num_hidden_layers
    assert calls == {"forward": layers, "backward": layers}
    exact = padded(objective, batch)
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "labels")}
    padded_in_bf16 = loss_and_gradients(objective, in_bf16(objective.model(**inputs).loss for _ in "1"))
    assert own[0] == pytest.approx(exact[0], rel=2e-3)
    assert gradient_error(own, exact) < 2 * gradient_error(padded_in_bf16, exact)


def test_attention_dropout_reaches_the_flash_kernel_in_training_only(tmp_path, tiny_model):
    objective, batch = objective_and_batch(tmp_path, tiny_model(head=True))
    with flash_stand_in.installed() as calls:
        loss_and_gradients(objective, in_bf16(own_terms(objective, batch)))
        assert calls == {"forward with dropout": 1, "backward": 1}
        with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
            objective.eval().evaluate(batch)
        assert calls == {"forward with dropout": 1, "backward": 1, "forward": 1}


def test_the_embedder_trains_through_the_flash_path_on_one_and_two_ranks(command, tmp_path, tiny_model):
    settings = ["+data=embed_same_task", f"data.source.path={support.write_embed_mix(tmp_path / 'mix')}"]
    settings += [f"model.name={tiny_model()}", "model.temperature=0.2", "data.train_group_size=3"]
    settings += ["data.sampler.batch_size=6", "trainer.precision=bf16-mixed", "trainer.max_steps=5"]
    status, output = command(*settings, *RECORDING, "output_dir=one")
    assert status == 0, output
    assert "Attention: variable-length flash attention, without padding" in output
    run_on_two_ranks("train", *settings, *RECORDING, "output_dir=two")
    # [steps, one rank or two or a padded pass in bf16, loss or gradient]
    errors = np.array(list(errors_against_padded(settings, ["one", "two"])))
    assert errors.shape == (5, 3, 2)
    assert (errors[:, :2].max(axis=(0, 1)) < 2 * errors[:, 2].max(axis=0)).all()
    assert errors.max() < 0.1


def alone(query, key, value, lengths, options):
    """Returns attention as its formula has it, one text at a time."""
    texts = []
    for queries, keys, values in zip(*(each.split(lengths) for each in (query, key, value)), strict=True):
        keys, values = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (keys, values))
        scores = torch.einsum("qhw,khw->hqk", queries, keys) * options.scale
        if options.softcap:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        back = torch.arange(len(queries))[:, None] - torch.arange(len(queries))
        for distance, reach in zip((back, -back), options.window, strict=True):
            if reach != UNLIMITED:
                scores = scores.masked_fill(distance > reach, -torch.inf)
        texts.append(torch.einsum("hqk,khw->qhw", scores.softmax(dim=2), values))
    return torch.cat(texts)


LENGTHS = st.lists(st.integers(1, 200), min_size=1, max_size=5).map(lambda lengths: sorted(lengths, reverse=True))
WINDOWS = st.builds(
    lambda reach, is_causal: Window(reach, 0 if is_causal else reach),
    st.just(UNLIMITED) | st.integers(1, 140),
    st.booleans(),
)


@given(lengths=LENGTHS, window=WINDOWS, softcap=st.sampled_from([None, 1.5]), key_heads=st.sampled_from([1, 2, 4]))
def test_groups_and_bands_compute_the_formula_and_its_gradient(lengths, window, softcap, key_heads):
    torch.manual_seed(0)
    states = [torch.randn(sum(lengths), heads, 4, requires_grad=True) for heads in (4, key_heads, key_heads)]
    options, of_output = Options(window, 0.7, 0.0, softcap), torch.randn_like(states[0])
    own = kernels.batched(*states, Segments(np.array(lengths), CPU, kernels.batched), options)
    expected = alone(*states, lengths, options)
    results = [(output, torch.autograd.grad(output, states, of_output)) for output in (own, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@given(lengths=LENGTHS, window=WINDOWS)
def test_flex_attention_is_given_every_visible_block_and_no_hidden_key(lengths, window):
    tokens = sum(lengths)
    zeros, one_hot = torch.zeros(tokens, 1, 1), torch.eye(tokens)[:, None]
    is_visible = alone(zeros, zeros, one_hot, lengths, Options(window, 1.0, 0.0, None))[:, 0] > 0
    mask = kernels._block_mask(Segments(np.array(lengths), CPU, kernels.flex), window)
    places = torch.arange(tokens)
    blocks = places // mask.BLOCK_SIZE[0]
    is_computed = mask.to_dense()[0, 0].bool()[blocks[:, None], blocks]
    assert torch.equal(is_computed & mask.mask_mod(0, 0, places[:, None], places), is_visible)


@pytest.mark.parametrize(
    ("dtype", "width", "dropout", "softcap", "has_flash", "kernel", "reason"),
    [
        (torch.bfloat16, 64, 0.1, None, True, kernels.flash, "without padding"),
        (torch.float16, 26, 0.0, None, True, kernels.flash, "without padding"),
        (torch.bfloat16, 256, 0.0, 50.0, True, kernels.flex, "cannot cap scores"),
        (torch.bfloat16, 256, 0.1, 50.0, True, kernels.batched, "has no dropout"),
        (torch.float32, 64, 0.0, None, True, kernels.batched, "needs bf16 or fp16"),
        (torch.bfloat16, 512, 0.0, None, True, kernels.batched, "up to 256 wide"),
        (torch.float16, 64, 0.0, None, False, kernels.batched, "this card lacks"),
    ],
)
def test_a_gpu_gets_the_best_kernel_that_serves(monkeypatch, dtype, width, dropout, softcap, has_flash, kernel, reason):
    monkeypatch.setattr(attention, "has_flash_kernel", lambda *_: has_flash)
    monkeypatch.setattr(attention, "_has_triton", lambda _: True)
    choice = choose_kernel([Layer(width, Options(Window(UNLIMITED, 0), None, dropout, softcap))], GPU, dtype)
    assert choice.kernel is kernel
    assert reason in choice.description


def test_the_window_of_a_multimodal_models_text_part_is_kept():
    text = WINDOWED | {"vocab_size": 300, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(text_config=text, vision_config=SIZE | {"image_size": 32})
    model = transformers.AutoModel.from_config(config).eval()
    texts = [torch.randint(200, 250, (1, length)) for length in (40, 17)]
    expected = torch.cat([model(input_ids=ids)[0] for ids in texts], dim=1)
    inputs = Unpadded.install(model, ORDINARY_IDS).inputs(np.array([40, 17]))
    own = model(input_ids=torch.cat(texts, dim=1), use_cache=False, **inputs)[0]
    torch.testing.assert_close(own, expected, atol=1e-4, rtol=1e-4)


def test_a_window_that_only_the_masks_know_of_limits_the_unpadded_texts():
    shape = WINDOWED | {"vocab_size": 300, "num_local_experts": 2}
    model = transformers.AutoModel.from_config(transformers.PhimoeConfig(**shape | {"sliding_window": 40}))
    unpadded = Unpadded.install(model, ORDINARY_IDS)
    assert unpadded.longest == 40
    assert "texts of over 40 tokens are padded" in describe_attention(model, unpadded)


def test_a_config_with_a_window_for_each_layer_is_read():
    model = transformers.AutoModel.from_config(transformers.MistralConfig(**WINDOWED, vocab_size=300))
    unpadded = Unpadded.install(model, ORDINARY_IDS)
    model.config.per_layer_config = {1: {"sliding_window": 9}}
    assert _longest_text(model.config, unpadded.layers) == math.inf
    without_windows = [Layer(8, Options(Window(UNLIMITED, 0), None, 0.0, None))] * 2
    assert _longest_text(model.config, without_windows) == 6


def test_off_the_cpu_heads_are_widened_for_the_memory_efficient_kernel(monkeypatch):
    def attend(query, key, value, *arguments, scale, enable_gqa):
        asked.append((query.shape[3], key.shape[3], value.shape[3], scale))
        return value

    asked, states = [], torch.empty(1, 2, 5, 26, device="meta")
    monkeypatch.setattr(kernels, "scaled_dot_product_attention", attend)
    options = kernels.Options(Window(-1, -1), None, 0.0, None)
    assert kernels.dense(states, states, states, mask=None, options=options).shape == states.shape
    assert asked == [(32, 32, 32, 26**-0.5)]
