"""Exact, resumable Lightning data modules for text training. The names here and in `testing` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ldata.common.errors import BadRow as BadRow
    from ldata.common.errors import DataWarning as DataWarning
    from ldata.common.errors import UserError as UserError
    from ldata.common.ragged import Ragged as Ragged
    from ldata.common.randomness import Randomness as Randomness
    from ldata.datamodule.base import DataModule as DataModule
    from ldata.modeling.adapters import LoRA as LoRA
    from ldata.objectives.by_row import RowObjective as RowObjective
    from ldata.objectives.optimizers import SGD as SGD
    from ldata.objectives.optimizers import AdamW as AdamW
    from ldata.recipes.bert_corpus.collator import MaskedLMBatch as MaskedLMBatch
    from ldata.recipes.bert_corpus.collator import NgramMaskCollator as NgramMaskCollator
    from ldata.recipes.bert_corpus.collator import TokenMaskCollator as TokenMaskCollator
    from ldata.recipes.bert_corpus.collator import WholeWordMaskCollator as WholeWordMaskCollator
    from ldata.recipes.bert_corpus.datamodule import BertCorpusDataModule as BertCorpusDataModule
    from ldata.recipes.bert_corpus.objective import MaskedLMObjective as MaskedLMObjective
    from ldata.recipes.embed_same_task.collator import ContrastiveCollator as ContrastiveCollator
    from ldata.recipes.embed_same_task.collator import EmbedBatch as EmbedBatch
    from ldata.recipes.embed_same_task.collator import InContextCollator as InContextCollator
    from ldata.recipes.embed_same_task.datamodule import EmbedSameTaskDataModule as EmbedSameTaskDataModule
    from ldata.recipes.embed_same_task.embedder import Embedder as Embedder
    from ldata.recipes.embed_same_task.objective import EmbedObjective as EmbedObjective
    from ldata.recipes.instruct.collator import InstructBatch as InstructBatch
    from ldata.recipes.instruct.collator import PackedCollator as PackedCollator
    from ldata.recipes.instruct.collator import PaddedCollator as PaddedCollator
    from ldata.recipes.instruct.collator import StreamCollator as StreamCollator
    from ldata.recipes.instruct.datamodule import InstructDataModule as InstructDataModule
    from ldata.recipes.instruct.objective import InstructObjective as InstructObjective
    from ldata.recipes.retromae.collator import RetroMAEBatch as RetroMAEBatch
    from ldata.recipes.retromae.collator import RetroMAECollator as RetroMAECollator
    from ldata.recipes.retromae.datamodule import RetroMAEDataModule as RetroMAEDataModule
    from ldata.recipes.retromae.objective import RetroMAEObjective as RetroMAEObjective
    from ldata.recipes.retromae.visibility import decoder_attention_mask as decoder_attention_mask
    from ldata.recipes.summarize.collator import FixedLengthCollator as FixedLengthCollator
    from ldata.recipes.summarize.collator import SummarizeBatch as SummarizeBatch
    from ldata.recipes.summarize.collator import summarize_inputs as summarize_inputs
    from ldata.recipes.summarize.datamodule import SummarizeDataModule as SummarizeDataModule
    from ldata.recipes.summarize.objective import SummarizeObjective as SummarizeObjective
    from ldata.recipes.summarize.sample_files import read_samples as read_samples
    from ldata.recipes.summarize.sample_files import write_samples as write_samples
    from ldata.runner.checkpoints import LastCheckpoint as LastCheckpoint
    from ldata.runner.config import from_config as from_config
    from ldata.runner.preemption import Preemption as Preemption
    from ldata.sampling.plan import Plan as Plan
    from ldata.sampling.rows import Rows as Rows
    from ldata.sampling.samplers import SameTaskSampler as SameTaskSampler
    from ldata.sampling.samplers import SequentialSampler as SequentialSampler
    from ldata.sampling.samplers import ShuffleSampler as ShuffleSampler
    from ldata.sampling.splits import CountSplit as CountSplit
    from ldata.sampling.splits import GivenSplit as GivenSplit
    from ldata.sampling.splits import HashSplit as HashSplit
    from ldata.sampling.splits import NoSplit as NoSplit
    from ldata.sampling.tasks import Task as Task
    from ldata.sources.source import HubSource as HubSource
    from ldata.sources.source import Source as Source
    from ldata.store.texts import SharedTexts as SharedTexts
    from ldata.text.padding import pad as pad
    from ldata.text.tokenizer import Tokenizer as Tokenizer

# Imported on first use, since most of them bring in torch.
_MODULES = {
    "runner.config": ["from_config"],
    "datamodule.base": ["DataModule"],
    "common.errors": ["BadRow", "DataWarning", "UserError"],
    "common.ragged": ["Ragged"],
    "recipes.bert_corpus.collator": [
        "MaskedLMBatch",
        "NgramMaskCollator",
        "TokenMaskCollator",
        "WholeWordMaskCollator",
    ],
    "recipes.bert_corpus.datamodule": ["BertCorpusDataModule"],
    "recipes.bert_corpus.objective": ["MaskedLMObjective"],
    "recipes.embed_same_task.collator": ["ContrastiveCollator", "EmbedBatch", "InContextCollator"],
    "recipes.embed_same_task.datamodule": ["EmbedSameTaskDataModule"],
    "recipes.embed_same_task.embedder": ["Embedder"],
    "recipes.embed_same_task.objective": ["EmbedObjective"],
    "recipes.instruct.collator": ["InstructBatch", "PackedCollator", "PaddedCollator", "StreamCollator"],
    "recipes.instruct.datamodule": ["InstructDataModule"],
    "recipes.instruct.objective": ["InstructObjective"],
    "recipes.retromae.collator": ["RetroMAEBatch", "RetroMAECollator"],
    "recipes.retromae.datamodule": ["RetroMAEDataModule"],
    "recipes.retromae.objective": ["RetroMAEObjective"],
    "recipes.retromae.visibility": ["decoder_attention_mask"],
    "recipes.summarize.collator": ["FixedLengthCollator", "SummarizeBatch", "summarize_inputs"],
    "recipes.summarize.datamodule": ["SummarizeDataModule"],
    "recipes.summarize.objective": ["SummarizeObjective"],
    "recipes.summarize.sample_files": ["read_samples", "write_samples"],
    "sampling.plan": ["Plan"],
    "common.randomness": ["Randomness"],
    "sampling.rows": ["Rows"],
    "sampling.samplers": ["SameTaskSampler", "SequentialSampler", "ShuffleSampler"],
    "sampling.tasks": ["Task"],
    "sources.source": ["HubSource", "Source"],
    "sampling.splits": ["CountSplit", "GivenSplit", "HashSplit", "NoSplit"],
    "store.texts": ["SharedTexts"],
    "text.padding": ["pad"],
    "text.tokenizer": ["Tokenizer"],
    "modeling.adapters": ["LoRA"],
    "runner.checkpoints": ["LastCheckpoint"],
    "objectives.optimizers": ["SGD", "AdamW"],
    "runner.preemption": ["Preemption"],
    "objectives.by_row": ["RowObjective"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("ldata.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'ldata' has no attribute {name!r}")
    return getattr(import_module(f"ldata.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
