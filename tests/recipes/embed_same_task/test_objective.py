"""The loss against a formula that encodes one text at a time and loops over rows."""

import json
import random
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ldata
from ldata.modeling import micro_batches
from ldata.recipes.embed_same_task import losses
from tests.ranks import run_on_two_ranks
from tests.support import (
    WORDS,
    embed_rows,
    epoch_of,
    final_weights,
    loss_and_gradients,
    metrics_of,
    own_terms,
    quiet_trainer,
    unpadded,
    write_embed_mix,
    write_rows,
)


def naive_losses(objective, batch, known=None):
    """For each row, its loss and whether its positive comes first. `known` has each row's known positives."""
    contrast = objective._EmbedObjective__contrast

    def embed(ids):
        hidden = objective.encoder.model(input_ids=torch.tensor([ids])).last_hidden_state[0]
        return {"cls": hidden[0], "mean": hidden.mean(dim=0), "last_token": hidden[-1]}[objective.encoder.pooling]

    def similarity(one, other, width):
        one, other = one[:width], other[:width]
        return one @ other / (one.norm() * other.norm() if objective.encoder.normalized else 1) / objective.temperature

    def cross_entropy(score, target, candidates):
        return torch.stack([score[slot] for slot in candidates]).logsumexp(0) - score[target]

    queries, texts = [embed(ids) for ids in unpadded(batch["query"])], unpadded(batch["passage"])
    group, results = len(texts) // len(queries), []
    slots = [slot for slot in range(len(texts)) if batch["passage_mask"][slot]]
    if objective.mask_false_negatives:
        slots = [slot for slot in slots if texts[slot] not in texts[slot - slot % group : slot]]
    passages = {slot: embed(texts[slot]) for slot in slots}
    for row, query in enumerate(queries):
        counted = [slot for slot in slots if slot == row * group or not known or texts[slot] not in known[row]]
        own = [slot for slot in counted if slot // group == row]
        rivals, losses = own if batch["no_in_batch_neg_flag"] else counted, []
        for width in sorted(contrast.widths or [len(query)]):
            score = {slot: similarity(query, passages[slot], width) for slot in rivals}
            loss = cross_entropy(score, own[0], rivals)
            if batch["teacher_scores"] is not None and batch["teacher_mask"][row]:
                shares = list(zip(own, batch["teacher_scores"][own].softmax(0), strict=True))
                if contrast.kd_loss_type == "kl_div":
                    loss = loss + sum(share * cross_entropy(score, slot, own) for slot, share in shares)
                else:
                    later = {slot: [other for other in rivals if other not in own or other >= slot] for slot in own}
                    loss = sum(share * cross_entropy(score, slot, later[slot]) for slot, share in shares)
            losses.append(loss)
        results.append((sum(losses) / len(losses), texts[max(rivals, key=score.get)] == texts[row * group]))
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
        (
            "bert",
            {"temperature": 0.1, "kd_loss_type": "m3_kd_loss", "mrl_dims": [16, 4], "layout": {"sub_batch_size": 2}},
        ),
        ("bert", {"normalized": False, "mrl_dims": [2, 16]}),
    ],
)
def test_loss_and_gradient_equal_the_naive_ones_for_every_task_type(make, monkeypatch, architecture, options):
    monkeypatch.setattr(micro_batches, "_WORTH_A_CPU_PASS", 20)
    data, objective = make(architecture, **options)
    assert objective.temperature == options.get("temperature", 1)
    for batch in epoch_of(data):
        expected = loss_and_gradients(
            objective, [torch.stack([loss for loss, _ in naive_losses(objective, batch)]).mean()]
        )
        torch.testing.assert_close(own_gradients(objective, batch), expected, rtol=1e-3, atol=5e-5)


def overlapping_rows(seed):
    """Few texts, so that queries repeat, negatives are others' positives, and short lists are filled up."""
    rng, texts = random.Random(seed), WORDS[:9]
    rows = [
        {
            "query": rng.choice(texts[:5]),
            "pos": rng.sample(texts[3:], rng.randint(1, 2)),
            "neg": rng.sample(texts, rng.randint(0, 3)),
        }
        for _ in range(12)
    ]
    return [row | {f"{side}_scores": [rng.random() for _ in row[side]] for side in ("pos", "neg")} for row in rows]


@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, {}), (1, {"kd_loss_type": "m3_kd_loss"}), (2, {"mrl_dims": [5, 16]}), (3, {"mask_false_negatives": False})],
)
def test_the_mask_equals_a_naive_one(make, monkeypatch, seed, options):
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", 30 if seed % 2 else 10**6)
    rows = overlapping_rows(seed)
    data, objective = make(source=rows, temperature=0.1, **options)
    encode, masked = data.tokenizer.pretrained.encode, 0
    for batch in epoch_of(data):
        queries = [rows[index]["query"] for index in batch["row_ids"]]
        known = [
            [encode(text) for row in rows if row["query"] == query for text in (query, *row["pos"])]
            for query in queries
        ]
        naive = naive_losses(objective, batch, known if objective.mask_false_negatives else None)
        expected = loss_and_gradients(objective, [torch.stack([loss for loss, _ in naive]).mean()])
        torch.testing.assert_close(own_gradients(objective, batch), expected, rtol=1e-3, atol=5e-5)
        assert objective.evaluate(batch)["accuracy"][0] == sum(solved for _, solved in naive)

        texts, present = unpadded(batch["passage"]), batch["passage_mask"].nonzero()[:, 0].tolist()
        firsts = [slot for slot in present if texts[slot] not in texts[slot - slot % 3 : slot]]
        counts = [
            sum(texts[slot] in own and slot != 3 * row for row, own in enumerate(known) for slot in firsts),
            len(present) - len(firsts),
        ]
        assert list(map(int, objective.step_figures().values())) == (counts if objective.mask_false_negatives else [])
        masked += min(counts)
    assert masked


def test_the_mask_and_grad_cache_span_ranks(command, tiny_model, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", overlapping_rows(0))
    settings = ["data=embed_same_task", f"data.source.path={path}", f"model.name={tiny_model()}", "data/split=none"]
    settings += [
        "data.sampler.batch_size=7",
        "data.collator.knowledge_distillation=true",
        "model.kd_loss_type=m3_kd_loss",
    ]
    settings += [
        "optimizer=sgd",
        "optimizer.warmup=0",
        "model.lr=0.03",
        "model.temperature=0.2",
        "trainer.gradient_clip_val=null",
    ]
    assert command(*settings, "model.dropout=0", "output_dir=one")[0] == 0
    run_on_two_ranks("train", *settings, "model.dropout=0", "data.collator.sub_batch_size=2", "output_dir=two")
    torch.testing.assert_close(final_weights(tmp_path / "one"), final_weights(tmp_path / "two"), rtol=0, atol=1e-5)
    assert metrics_of(tmp_path / "one") == pytest.approx(metrics_of(tmp_path / "two"), abs=1e-4)
    assert metrics_of(tmp_path / "two")["train/false_negatives"] > 0

    # With dropout, the same passes must give the same gradients whether they are kept or made again.
    settings += ["model.dropout=0.3", "data.collator.sub_batch_size=2"]
    run_on_two_ranks("train", *settings, "model.micro_batch_tokens=100000", "output_dir=kept")
    run_on_two_ranks("train", *settings, "output_dir=cached")
    kept, cached, plain = (final_weights(tmp_path / name) for name in ("kept", "cached", "two"))
    torch.testing.assert_close(kept, cached, rtol=0, atol=1e-5)
    assert max((kept[name] - plain[name]).abs().max() for name in kept) > 1e-3


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_a_second_pass_replays_dropout(make, precision):
    data, objective = make(dropout=0.3, layout={"sub_batch_size": 1}, micro_batch_tokens=1)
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
    objective.encoder.register_forward_pre_hook(lambda _, arguments: passes.append(arguments[0].micro_batch))
    batch = next(batch for batch in epoch_of(data) if not batch["passage_mask"].all())
    objective.evaluate(batch)
    assert max(layout.size for layout in passes) <= 200
    assert sum(len(layout.texts) for layout in passes) == 5 + len(batch["passage_ids"][batch["passage_mask"]].unique())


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
    assert {name: value for name, value in logged.items() if "@" not in name} == pytest.approx(expected, abs=1e-4)
    assert len(expected) == 13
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
    with pytest.raises(ldata.UserError, match=r"pooling_mode_median.*model\.sentence_pooling_method"):
        pooling({"pooling_mode_median": True})
    # sentence-transformers joins flags in an order of its own, whatever that of the file.
    assert pooling({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}) == "max+mean"


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("llama", {"sentence_pooling_method": "cls"}, "causal"),
        ("bert", {"mrl_dims": [8, 17]}, "up to the model's"),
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
    objective.check_trainer(quiet_trainer(devices=2, strategy="ddp"))  # 3 and 2 rows
    with pytest.raises(ldata.UserError, match="negatives_cross_device=true"):
        objective.check_trainer(quiet_trainer(devices=3, strategy="ddp"))  # 2, 2 and 1


@given(
    ids=st.lists(st.integers(-3, 6), min_size=1, max_size=9),
    known=st.lists(st.lists(st.integers(-4, 8), min_size=3, max_size=3), min_size=1, max_size=4),
)
def test_known_positives_are_found_as_by_comparing_each_with_each(ids, known):
    expected = [[passage in row for passage in ids] for row in known]
    ids, known = torch.tensor(ids), torch.tensor(known)
    assert losses._Pool(ids).is_known(known, len(known)).tolist() == expected
    assert losses._is_known(ids.expand(len(known), -1), known).tolist() == expected
