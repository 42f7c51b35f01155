"""Code as a user writes it. `pins.py` copies it into a release's archive, and the tests import that copy.

The key of a subclass's store covers its hooks, and each global and instance attribute whose name occurs in them. The
names here are chosen to collide with those that a later base class might want for itself.
"""

import torch
from transformers import AutoModelForSequenceClassification

import ldata

batches = store = "?"


def prepared(text):
    return text.strip()


def pipeline(text):
    return prepared(text).removesuffix(batches) + store


class Questions(ldata.EmbedSameTaskDataModule):
    """A shipped recipe with another `parse`, which ends every query with a question mark.

    Its key changes if the base class gains an instance attribute that is named like one of the globals above, or if
    an attribute that `parse` reads becomes a property.
    """

    def parse(self, row):
        if self.seed < 0 or self.collator is None or self.tokenizer is None:
            raise ldata.BadRow("the data module lacks an option.", "invalid_row")
        return super().parse({**row, "query": pipeline(row["query"])})


class Lengths(ldata.DataModule):
    """A recipe that labels each text as short or long.

    `pipeline`, `input_format`, `row_costs`, `make_tasks` and `describe_report` are its own, and override nothing.
    """

    fields = ("text",)
    input_format = "text: {}"

    def __init__(self, source, tokenizer, *, long_from, max_length, **options):
        super().__init__(source, tokenizer, **options)
        self.long_from = long_from
        self.max_length = max_length
        self.pipeline = ["strip", "lower"]
        self.row_costs = {"short": 1.0, "long": 2.0}

    def make_tasks(self, text):
        """Returns the text to classify and its label."""
        for method in self.pipeline:
            text = getattr(text, method)()
        return self.input_format.format(text), int(len(text) >= self.long_from)

    def describe_report(self):
        raise AssertionError("ldata called a method of the user's that is no hook.")

    def parse(self, row):
        return self.make_tasks(row["text"])

    def split_key(self, record):
        return record[0]

    def encode(self, records):
        ids = self.tokenizer.encode([text for text, _ in records])
        return {"ids": self.tokenizer.framed(ids, self.max_length), "label": [label for _, label in records]}

    def collate(self, rows, rng):
        labels = torch.tensor(rows["label"])
        costs = torch.where(labels == 1, self.row_costs["long"], self.row_costs["short"])
        jitter = torch.tensor(rng.uniform("jitter", 1), dtype=torch.float32).flatten()
        return {"inputs": ldata.pad(rows["ids"], self.tokenizer.pad_id), "label": labels, "weight": costs + jitter}


class LengthClassifier(ldata.RowObjective):
    """The objective for `Lengths`."""

    def load_model(self, config):
        return AutoModelForSequenceClassification.from_pretrained(config.name_or_path, config=config)

    def measure(self, batch):
        logits = self.model(**batch["inputs"]).logits
        return {"loss": batch["weight"] * torch.nn.functional.cross_entropy(logits, batch["label"], reduction="none")}
