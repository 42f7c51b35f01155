"""What a release stored must open in every later one. `version_N/` holds such files, and is never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ldata
from ldata.common.files import digest_of
from ldata.common.randomness import derive_key, permute
from tests.support import BYTE_BPE, contents

VERSION_1 = Path(__file__).parent / "version_1"


def module_over(folder):
    return ldata.EmbedSameTaskDataModule(
        folder / "data",
        BYTE_BPE,
        split=ldata.HashSplit(0.3),
        sampler=ldata.SameTaskSampler(3),
        collator=ldata.InContextCollator(knowledge_distillation=True, shuffle_ratio=0.5),
        train_group_size=3,
        symmetric_train_group_size=2,
        cache_dir=folder / "cache",
    )


def recorded_batches(module):
    places = [(0, 0, "train"), (1, 7, "train"), (0, 0, "validation")]
    return [contents(module.batch_at(step, epoch=epoch, split=split)) for step, epoch, split in places]


def test_a_version_1_store_and_checkpoint_give_the_batches_they_gave(tmp_path):
    module = module_over(shutil.copytree(VERSION_1, tmp_path / "copy"))
    module.encode = lambda records: pytest.fail("the stored data was prepared again")
    recorded = json.loads((VERSION_1 / "recorded.json").read_text())
    module.load_state_dict(recorded["checkpoint_state"])
    for batch, expected in zip(recorded_batches(module), recorded["batches"], strict=True):
        assert [{key: row[key] for key in expected[0]} for row in batch] == expected


MORE_RECIPES = {
    "bert_corpus": ["data.max_length=12"],
    "retromae": ["data.max_seq_length=12"],
    "instruct": ["data/collator=packed", "data.max_length=80", "data.collator.chunk_size=160"],
}


def more_recipes_module(folder, name):
    settings = [f"data.source.path={folder}/data/{'instruct' if name == 'instruct' else 'corpus'}.jsonl"]
    settings += [f"data.cache_dir={folder}/cache", "data/split=count", "data.split.validation=1", "data.split.test=1"]
    return ldata.from_config(name, [*settings, "data.sampler.batch_size=2", *MORE_RECIPES[name]])


def batch_digests(module):
    places = [(0, "train"), (7, "train"), (0, "validation"), (0, "test")]
    return [digest_of(contents(module.batch_at(0, epoch=epoch, split=split))) for epoch, split in places]


@pytest.mark.parametrize("name", MORE_RECIPES)
def test_so_do_those_of_the_other_recipes(tmp_path, name):
    module = more_recipes_module(shutil.copytree(VERSION_1 / "more_recipes", tmp_path / "copy"), name)
    module.encode = lambda records: pytest.fail("the stored data was prepared again")
    recorded = json.loads((VERSION_1 / "more_recipes" / "recorded.json").read_text())[name]
    module.load_state_dict(recorded["checkpoint_state"])
    assert batch_digests(module) == recorded["batches"]


def summarize_module(folder):
    settings = [f"data.source.path={folder}/posts.csv", f"data.cache_dir={folder}/cache", "data.query.length=24"]
    settings += ["data/split=count", "data.split.validation=1", "data.split.test=1", "data.sampler.batch_size=2"]
    return ldata.from_config("summarize", [*settings, "data.tasks.posts.weight=1.5"])


def test_and_those_of_a_summarisation_mixture_with_its_sample_files(tmp_path):
    folder = shutil.copytree(VERSION_1 / "summarize", tmp_path / "copy")
    module, recorded = summarize_module(folder), json.loads((folder / "recorded.json").read_text())
    module.encode = lambda records: pytest.fail("the stored data was prepared again")
    module.load_state_dict(recorded["checkpoint_state"])
    assert batch_digests(module) == recorded["batches"]
    [sample] = ldata.read_samples(folder / "samples")
    assert sample["context_tokens"].tolist() == module.batch_at(0, split="test")["context"]["tokens"][0].tolist()


def test_the_order_of_a_large_task_is_the_one_that_checkpoints_count_on():
    assert permute(derive_key(42, "rows", 0, 0), 10**6, np.arange(4)).tolist() == [21684, 580284, 883025, 57846]
