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
        if not isinstance(row.get("text"), str):
            raise ldata.BadRow("field 'text' is missing, or is no string.", "no_text")
        if not row["text"].strip():
            raise ldata.UnwantedRow("the text is blank.", "blank")  # which is dropped and counted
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
        read = ldata.pipeline_of(self).prepared.read
        packs, packs_of_task, count = [], {}, 0
        for task, row_ids in tasks.items():  # each apart, so that data.tasks can weight them
            packs.append(ldata.pack_whole_rows(row_ids, read("ids", row_ids).lengths, self.max_length))
            packs_of_task[task] = count + np.arange(len(packs[-1]))
            count += len(packs[-1])
        # The sampler mixes, shuffles and batches the packs as it would rows.
        return ldata.PackPlan(ldata.Packs.stack(packs), super().plan(split, packs_of_task))

    def collate(self, rows, rng):
        ids, packs = rows["ids"], rows.packs
        return {
            "input_ids": packs.lay_out(ids, self.tokenizer.pad_id, self.max_length),
            "labels": packs.lay_out(ids, -100, self.max_length),
            "position_ids": packs.position_ids(ids.lengths, self.max_length),
        }
