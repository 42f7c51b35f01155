"""Every data module that must keep the promises. A new recipe adds itself to RECIPES."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

import ldata
from tests import support


@dataclass(frozen=True)
class Recipe:
    write: Callable  # (folder) -> its source
    rows: Callable  # (count) -> valid raw rows
    key_field: str
    module: Callable  # (source, batch_size, **options) -> data module


def _toy(source, batch_size=4, drop_last=False, **options):
    return support.toy_module(source, sampler=ldata.ShuffleSampler(batch_size, drop_last), **options)


def _embedder(source, batch_size=4, drop_last=False, **options):
    collator = ldata.InContextCollator(max_examples=5, knowledge_distillation=True, sub_batch_size=5)
    return support.embed_module(
        source, sampler=ldata.SameTaskSampler(batch_size, drop_last), collator=collator, train_group_size=3, **options
    )


RECIPES = {
    "toy": Recipe(
        lambda folder: support.write_rows(folder / "a.jsonl", support.toy_rows(37)), support.toy_rows, "text", _toy
    ),
    "embed_same_task": Recipe(support.write_embed_mix, support.embed_rows, "query", _embedder),
}


@pytest.fixture(params=RECIPES)
def recipe(request):
    return RECIPES[request.param]


@pytest.fixture
def source(recipe, tmp_path):
    return recipe.write(tmp_path / "data")
