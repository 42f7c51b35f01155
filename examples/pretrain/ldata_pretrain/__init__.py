"""Packed causal pre-training on plain text, as a plug-in.

pip install ./examples/pretrain
python -m ldata.train +data=pretrain data.source.path=books.txt model/lora=default
"""

import numpy as np

import ldata


class PretrainDataModule(ldata.DataModule):
    """Each line of a text file is a document. A long one becomes several rows, and short ones share a pack."""

    fields = ("text",)

    def __init__(self, source, tokenizer, *, max_length=1024, **options):
        super().__init__(source, tokenizer, **options)
        self.max_length = max_length

    @ldata.hook
    def input_format(self):
        return ldata.InputFormat(known_columns=self.fields, reads_text_files=True)

    def parse(self, row):
        if not isinstance(row.get("text"), str) or not row["text"].strip():
            raise ldata.BadRow("field 'text' is missing or blank. Fill it.", "no_text")
        return row["text"]

    def split_key(self, record):
        return record.strip()

    def encode(self, records):
        opening, _ = self.tokenizer.frame
        end = self.tokenizer.special_tokens["eos_token_id"]
        chunks, record_index = [], []
        for index, ids in enumerate(self.tokenizer.encode(records)):
            document = [*opening.tolist(), *ids.tolist(), end]
            # Nothing predicts a chunk's first token, so that is the last one of the chunk before.
            for start in range(0, len(document) - 1, self.max_length - 1):
                chunks.append(document[start : start + self.max_length])
                record_index.append(index)
        return {"ids": ldata.Ragged.from_lists(chunks, np.int32), "record_index": record_index}

    def plan(self, split, tasks):
        if not tasks:
            return super().plan(split, tasks)
        row_ids = np.concatenate(list(tasks.values()))
        lengths = ldata.pipeline_of(self).prepared.read("ids", row_ids).lengths
        packs = ldata.pack_whole_rows(row_ids, lengths, self.max_length)
        # The sampler shuffles and batches the packs as it would rows.
        order = super().plan(split, {ldata.Task(name="packs"): np.arange(len(packs))})
        return ldata.PackPlan(packs, order)

    def collate(self, rows, rng):
        ids = rows["ids"]
        is_real = rows.is_real.repeat(ids.lengths)  # filler, which evens out the ranks, gets no labels
        labels = ldata.Ragged.from_lengths(np.where(is_real, ids.flat(), -100), ids.lengths)
        return {
            "input_ids": rows.packs.lay_out(ids, self.tokenizer.pad_id, self.max_length),
            "labels": rows.packs.lay_out(labels, -100, self.max_length),
            "position_ids": rows.packs.position_ids(ids.lengths, self.max_length),
        }
