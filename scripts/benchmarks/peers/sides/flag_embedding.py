"""FlagEmbedding's in-context dataset and collator, at the settings of bge-en-icl."""

from collections.abc import Iterator

from FlagEmbedding.finetune.embedder.decoder_only.icl.arguments import DecoderOnlyEmbedderICLDataArguments
from FlagEmbedding.finetune.embedder.decoder_only.icl.dataset import (
    AbsEmbedderSameDatasetCollator,
    DecoderOnlyEmbedderICLSameDatasetTrainDataset,
)
from timing import use_one_thread
from transformers import AutoTokenizer

from peers.clocks import time_loader
from peers.job import Figures, Job


def batches(job: Job) -> Figures:
    use_one_thread()
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.add_special_tokens({"additional_special_tokens": ["<instruct>", "<query>", "<response>"]})
    lengths = {"query_max_len": 2048, "passage_max_len": job.length, "pad_to_multiple_of": 8}
    settings = DecoderOnlyEmbedderICLDataArguments(
        train_data=[str(job.source)],
        cache_path=str(job.scratch),
        train_group_size=8,
        same_dataset_within_batch=True,
        query_instruction_format="<instruct>{}\n<query>{}",
        icl_suffix_str="\n<response>",
        example_query_max_len=256,
        example_passage_max_len=256,
        **lengths,
    )
    dataset = DecoderOnlyEmbedderICLSameDatasetTrainDataset(settings, job.batch_size, 0, tokenizer)
    collator = AbsEmbedderSameDatasetCollator(tokenizer, sub_batch_size=64, **lengths)

    def epochs() -> Iterator[object]:
        while True:
            yield from (collator([dataset[step]]) for step in range(len(dataset)))
            dataset.refresh_epoch()

    return time_loader(epochs(), job.seconds)
