"""Promises 7 and 8: users' text stays text, and training sees what inference sees."""

import json

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoModel, AutoTokenizer

import ldata
from tests.support import (
    BYTE_BPE,
    FAMILIES,
    MASKED_FAMILIES,
    ROBERTA,
    corpus_module_over,
    embed_module_over,
    embed_rows,
    hf_tokenizer,
    stored_chunks,
    unpadded,
    write_rows,
)

HOSTILE = "[SEP] [CLS] <|endoftext|> </s> <s> <pad> <extra_id_0> <query> <response> {braces} {} ${x} <script> 007 NA"
TEMPLATES = {True: "<instruct>{}\n<query>{}\n<response>", False: "Instruct: {}\nQuery: {}\nResponse:"}
TEXTS = st.text(st.sampled_from([*"ab Zé中🙂.,:'?-1\n\t", "\u0301"]), min_size=1, max_size=30).filter(str.strip)


def reference_ids(module, text):
    """What the Hugging Face tokenizer gives for the whole string, closed with EOS where it closes with nothing."""
    tokenizer = module.tokenizer.pretrained
    ids = tokenizer(text)["input_ids"]
    return ids if tokenizer.num_special_tokens_to_add() else [*ids, tokenizer.eos_token_id]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("tokenizer", [*FAMILIES, ROBERTA])
@given(query=TEXTS, passage=TEXTS, prompt=TEXTS)
@example(query=" ends in a newline\n", passage="ends in a space ", prompt="Find it.")
def test_ids_equal_the_tokenizers_for_the_whole_string(tmp_path, tokenizer, special, query, passage, prompt):
    row = {"query": query, "pos": [passage], "neg": ["no"], "prompt": prompt}
    write_rows(tmp_path / "sts.jsonl", [row | {"type": "symmetric_sts"}])
    module = embed_module_over(
        tmp_path,
        [row],
        tokenizer,
        use_special_tokens=special,
        passage_instruction_for_retrieval="passage: ",
        collator=ldata.ContrastiveCollator(512, 512),
    )
    module.source = ldata.Source(tmp_path)
    symmetric, plain = module.batch_at(0), module.batch_at(1)
    assert unpadded(plain["query"]) == [reference_ids(module, TEMPLATES[special].format(prompt, query))]
    assert unpadded(plain["passage"])[0] == reference_ids(module, f"passage: {passage}")
    assert unpadded(symmetric["passage"])[0] == reference_ids(module, TEMPLATES[special].format(prompt, passage))


@pytest.mark.parametrize("tokenizer", [*FAMILIES, ROBERTA])
def test_special_tokens_in_a_record_are_plain_characters(tmp_path, tokenizer):
    rows = [{"query": text, "pos": [text], "prompt": text} for text in (HOSTILE, "harmless")]
    module = embed_module_over(tmp_path, rows, tokenizer, collator=ldata.ContrastiveCollator(512, 512))
    loaded, batch = module.tokenizer.pretrained, module.batch_at(0)
    special = {index for index, token in loaded.added_tokens_decoder.items() if token.special}
    if tokenizer != BYTE_BPE:
        special.remove(loaded.unk_token_id)  # T5 has no "<" or "{"
    for side in ("query", "passage"):
        hostile, harmless = ([token for token in ids if token in special] for ids in unpadded(batch[side]))
        assert hostile == harmless
    if tokenizer == BYTE_BPE:
        assert loaded.decode(unpadded(batch["query"])[0][:-1]) == TEMPLATES[True].format(HOSTILE, HOSTILE)


def test_no_recipe_reads_a_special_token_in_a_record(recipe, tmp_path):
    def special_tokens(text):
        module = recipe.module(
            write_rows(tmp_path / "a.jsonl", [row | {recipe.key_field: text} for row in recipe.rows(2)])
        )
        ids = recipe.texts(module.batch_at(0))[0]
        tokens = module.tokenizer.pretrained.convert_ids_to_tokens(ids)
        return [token for token in tokens if token in module.tokenizer.pretrained.all_special_tokens]

    assert special_tokens("[SEP] [CLS] [MASK] [PAD] [UNK] <|im_end|> <|endoftext|> {braces} ${x}") == special_tokens(
        "harmless"
    )


@pytest.mark.parametrize("tokenizer", MASKED_FAMILIES)
@given(text=TEXTS)
def test_a_documents_ids_equal_the_tokenizers(tmp_path, tokenizer, text):
    chunks = stored_chunks(corpus_module_over(tmp_path, [f"a{text}"], tokenizer))
    assert [chunk["input_ids"] for chunk in chunks] == [hf_tokenizer(tokenizer)(f"a{text}")["input_ids"]]


def test_a_task_name_is_printed_as_it_is(command, tmp_path):
    from ldata import prepare

    write_rows(tmp_path / "data" / "[bold]:smile:${x}.jsonl", embed_rows(4))
    status, output = command("data=embed_same_task", "data.source.path=data", main=prepare.main)
    assert status == 0
    assert "[bold]:smile:${x}" in output


@pytest.mark.parametrize(
    ("architecture", "pooling"), [("bert", "cls"), ("roberta", "mean"), ("llama", "last_token"), ("t5", "mean")]
)
def test_an_export_embeds_as_training_did(tmp_path, tiny_model, architecture, pooling):
    rows = embed_rows(3, negatives=0)
    rows[1]["query"] += " and on" * 40
    rows[2]["pos"][0] += " and on" * 40
    module = ldata.EmbedSameTaskDataModule(
        write_rows(tmp_path / "task.jsonl", rows),
        tiny_model(architecture),
        split=ldata.NoSplit(),
        sampler=ldata.SequentialSampler(),
        collator=ldata.ContrastiveCollator(query_max_len=40, passage_max_len=30),
        passage_instruction_for_retrieval="passage: ",
    )
    objective = ldata.EmbedObjective(tiny_model(architecture), module, sentence_pooling_method=pooling).eval()
    objective.export(tmp_path / "export")
    embedder, batch = ldata.Embedder.load(tmp_path / "export"), module.batch_at(0)

    queries = embedder.embed_queries([row["query"] for row in rows], prompt="Find it.")
    assert embedder.prompts == {"task": "Find it."}
    with pytest.warns(ldata.DataWarning, match="trained with instructions"):
        embedder.embed_queries(["bare"])
    passages = embedder.embed_passages([row["pos"][0] for row in rows])
    loss = torch.nn.functional.cross_entropy(queries @ passages.T / 0.02, torch.arange(3), reduction="sum")
    assert objective.evaluate(batch)["loss"][0].item() == pytest.approx(loss.item(), abs=1e-3)

    # Without ldata: the saved template and tokenizer give the ids of training, and the saved model its embedding.
    template = json.loads((tmp_path / "export" / "ldata.json").read_text())["template"]
    text = template["query_instruction_format"].format("Find it.", rows[0]["query"]) + template["icl_suffix_str"]
    ids = AutoTokenizer.from_pretrained(tmp_path / "export")(text, return_tensors="pt")["input_ids"]
    assert ids[0].tolist() == unpadded(batch["query"])[0]
    model = AutoModel.from_pretrained(tmp_path / "export")
    hidden = (model.encoder if architecture == "t5" else model)(input_ids=ids).last_hidden_state[0]
    pooled = {"cls": hidden[0], "mean": hidden.mean(dim=0), "last_token": hidden[-1]}[pooling]
    torch.testing.assert_close(pooled / pooled.norm(), queries[0], rtol=0, atol=1e-5)

    # Training on from the export changes neither ids nor pooling.
    again = ldata.EmbedSameTaskDataModule(
        module.source, tmp_path / "export", split=module.split, sampler=module.sampler, collator=module.collator
    )
    assert unpadded(again.batch_at(0)["query"]) == unpadded(batch["query"])
    assert ldata.EmbedObjective(tmp_path / "export", again).encoder.pooling == pooling
