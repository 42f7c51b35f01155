"""The loss against a formula that encodes one text at a time and loops over rows."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import ldata
from ldata.training import length_groups
from tests.support import (
    embed_rows,
    epoch_of,
    loss_and_gradients,
    own_terms,
    quiet_trainer,
    unpadded,
    write_embed_mix,
    write_rows,
)


def naive_losses(objective, batch):
    """For each row, its loss and whether its positive comes first."""

    def embed(ids):
        hidden = objective.encoder.model(input_ids=torch.tensor([ids])).last_hidden_state[0]
        vector = {"cls": hidden[0], "mean": hidden.mean(dim=0), "last_token": hidden[-1]}[objective.encoder.pooling]
        return vector / vector.norm() if objective.encoder.normalized else vector

    queries, texts = [embed(ids) for ids in unpadded(batch["query"])], unpadded(batch["passage"])
    passages = {slot: embed(ids) for slot, ids in enumerate(texts) if batch["passage_mask"][slot]}
    group, results = len(texts) // len(queries), []
    for row, query in enumerate(queries):
        score = {slot: query @ passage / objective.temperature for slot, passage in passages.items()}
        own = [slot for slot in score if slot // group == row]
        rivals = own if batch["no_in_batch_neg_flag"] else list(score)
        loss = torch.stack([score[slot] for slot in rivals]).logsumexp(0) - score[row * group]
        if batch["teacher_scores"] is not None and batch["teacher_mask"][row]:
            student = torch.stack([score[slot] for slot in own])
            loss = loss - (batch["teacher_scores"][own].softmax(0) * student.log_softmax(0)).sum()
        results.append((loss, texts[max(rivals, key=score.get)] == texts[row * group]))
    return results


def own_gradients(objective, batch):
    return loss_and_gradients(objective, own_terms(objective, batch))


@pytest.fixture
def make(tmp_path, tiny_model):
    def make(architecture="bert", source=None, layout=None, split=None, model=None, **options):
        data = ldata.EmbedSameTaskDataModule(
            source or write_embed_mix(tmp_path / "data", rows=5),
            tiny_model(architecture),
            split=split or ldata.NoSplit(),
            sampler=ldata.SameTaskSampler(5),
            collator=ldata.InContextCollator(knowledge_distillation=True, max_examples=2, **layout or {}),
            train_group_size=3,
            symmetric_train_group_size=3,
        )
        return data, ldata.EmbedObjective(model or tiny_model(architecture), data, **{"dropout": 0.0} | options)

    return make


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("bert", {"sentence_pooling_method": "cls", "temperature": 0.1}),
        ("bert", {"normalized": False, "layout": {"sub_batch_size": 4}, "micro_batch_tokens": 150}),
        ("roberta", {"temperature": 0.1, "layout": {"padding_side": "left"}}),
        ("llama", {"temperature": 0.1, "micro_batch_tokens": 1}),
        ("gpt2", {"temperature": 0.1, "layout": {"padding_side": "left"}}),
        ("t5", {"temperature": 0.1}),
    ],
)
def test_loss_and_gradient_equal_the_naive_ones_for_every_task_type(make, monkeypatch, architecture, options):
    monkeypatch.setattr(length_groups, "_TOKENS_WORTH_A_PASS", 20)
    data, objective = make(architecture, **options)
    assert objective.temperature == options.get("temperature", 1)
    for batch in epoch_of(data):
        expected = loss_and_gradients(
            objective, [torch.stack([loss for loss, _ in naive_losses(objective, batch)]).mean()]
        )
        torch.testing.assert_close(own_gradients(objective, batch), expected, rtol=1e-3, atol=5e-5)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_a_second_pass_replays_dropout(make, precision):
    data, objective = make(dropout=0.3, layout={"sub_batch_size": 1})
    results = []
    for objective.micro_batch_tokens in (10**6, 1):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == torch.bfloat16):
            results.append(own_gradients(objective, data.batch_at(0)))
    (loss, whole), (same_loss, in_parts) = results
    assert loss == pytest.approx(same_loss, rel=1e-4)
    whole, in_parts = (torch.cat([part.flatten() for part in found.values()]) for found in (whole, in_parts))
    assert (whole - in_parts).norm() < whole.norm() * (1e-4 if precision == torch.float32 else 2e-2)


def test_no_pass_exceeds_the_token_budget_or_encodes_a_masked_slot(make):
    data, objective = make(micro_batch_tokens=200)
    passes = []
    objective.encoder.register_forward_pre_hook(lambda _, arguments: passes.append(arguments[0].input_ids.shape))
    batch = next(batch for batch in epoch_of(data) if not batch["passage_mask"].all())
    objective.evaluate(batch)
    assert max(rows * length for rows, length in passes) <= 200
    assert sum(rows for rows, _ in passes) == 5 + batch["passage_mask"].sum()


def test_validation_reports_means_over_rows_for_each_task(make, tmp_path):
    data, objective = make(source=write_embed_mix(tmp_path / "more", rows=12), split=ldata.CountSplit(37))
    [logged] = quiet_trainer().validate(objective, data, verbose=False)
    results = {}
    for batch in epoch_of(data, "validation"):
        for prefix in ("val/", f"val/{batch['task']}/"):
            results.setdefault(prefix, []).extend(naive_losses(objective, batch))
    expected = {"val/rows": 37}
    for prefix, rows in results.items():
        expected[f"{prefix}loss"] = sum(loss.item() for loss, _ in rows) / len(rows)
        expected[f"{prefix}accuracy"] = sum(solved for _, solved in rows) / len(rows)
    assert logged == pytest.approx(expected, abs=1e-4)
    assert len(logged) == 13
    assert 0 < logged["val/accuracy"] < 1


def test_pooling_comes_from_the_models_own_config(make, tiny_model, tmp_path):
    assert [make(name)[1].encoder.pooling for name in ("bert", "llama", "gpt2")] == ["mean", "last_token", "last_token"]
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "modules.json").write_text(json.dumps([{"path": "p", "type": "sentence_transformers.models.Pooling"}]))

    def pooling(config, **options):
        write_rows(folder / "p" / "config.json", [config])
        return make(model=folder, **options)[1].encoder.pooling

    assert pooling({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}) == "cls"
    assert pooling({"pooling_mode": "lasttoken"}) == "last_token"
    assert pooling({"pooling_mode": "max"}, sentence_pooling_method="mean") == "mean"
    with pytest.raises(ldata.UserError, match=r"pooling_mode_max_tokens.*model\.sentence_pooling_method"):
        pooling({"pooling_mode_max_tokens": True})


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("llama", {"sentence_pooling_method": "cls"}, "causal"),
        ("roberta", {"layout": {"passage_max_len": 513}}, "passage_max_len=513 is beyond the 512 positions"),
    ],
)
def test_impossible_models_are_refused(make, architecture, options, message):
    with pytest.raises(ldata.UserError, match=message):
        make(architecture, **options)


def test_a_tokenizer_too_large_for_the_model_is_refused(make, tiny_model):
    with pytest.raises(ldata.UserError, match=r"data\.tokenizer\.name"):
        make("llama", model=tiny_model("bert"))


def test_a_query_alone_on_its_rank_needs_cross_device_negatives(make, tmp_path):
    _, objective = make(
        source=write_rows(tmp_path / "pairs.jsonl", embed_rows(5, neg=None)), negatives_cross_device=False
    )
    objective.check_trainer(SimpleNamespace(accumulate_grad_batches=1, world_size=2))  # 3 and 2 rows
    with pytest.raises(ldata.UserError, match="negatives_cross_device=true"):
        objective.check_trainer(SimpleNamespace(accumulate_grad_batches=1, world_size=3))  # 2, 2 and 1
