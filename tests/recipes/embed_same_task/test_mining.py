"""Mined rows against a whole matrix of scores, and the same file from any ranks and after any kill."""

import json
import os
import random
import signal
import tracemalloc
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ldata
from ldata import mine, stores
from ldata.common.cache_layout import store_folders
from ldata.recipes.embed_same_task.mining import Miner, Mining, candidates, embeddings, miner, work
from ldata.store import derived_cache
from tests.ranks import Job
from tests.support import WORDS, embed_module, embed_rows, epoch_of, row_ids, write_rows

RNG = random.Random(0)
PAIRS = [(f"{WORDS[index % 16]} q", " ".join([*RNG.choices(WORDS, k=4), str(index)])) for index in range(40)]
SMALL_PIECES = [
    (miner, "_ROWS_AT_ONCE", 7),
    (candidates, "_PASSAGES_AT_ONCE", 9),
    (candidates, "_BLOCKS_IN_A_PASS", 4),
    (embeddings, "_PASSAGES_IN_A_PIECE", 8),
]


@pytest.fixture
def run(command, tiny_model, tmp_path, monkeypatch):
    for patch in SMALL_PIECES:
        monkeypatch.setattr(*patch)
    (tmp_path / "pairs.csv").write_text("question,answer\n" + "".join(f"{query},{text}\n" for query, text in PAIRS))

    def run(*overrides, status=0):
        settings = [
            "data.source.path=pairs.csv",
            f"model.name={tiny_model()}",
            "mine.output=mined.jsonl",
            "data.split.validation=0",
        ]
        actual, output = command(*settings, *overrides, main=mine.main, choices=mine.CHOICES)
        assert actual == status, output
        path = tmp_path / "mined.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() and not status else output

    return run


@pytest.fixture
def ranked(tiny_model, tmp_path):
    """For each pair, the other queries' passages with their distance below its own, nearest first."""
    module = ldata.EmbedSameTaskDataModule(embed_rows(2, prompt=None), tiny_model(), use_prompts=False)
    ldata.EmbedObjective(tiny_model(), module).export(tmp_path / "export")
    embedder, (queries, texts) = ldata.Embedder.load(tmp_path / "export"), zip(*PAIRS, strict=True)
    scores = (embedder.embed_queries(queries) @ embedder.embed_passages(texts).T).tolist()
    return [
        sorted(
            (row[index] - score, text)
            for score, (other, text) in zip(row, PAIRS, strict=True)
            if other != queries[index]
        )
        for index, row in enumerate(scores)
    ]


def test_negatives_are_within_the_range_and_below_the_margin(run, ranked):
    with pytest.warns(ldata.DataWarning, match="rows got fewer than 3"):
        rows = run("mine.negatives=3", "mine.range_min=2", "mine.range_max=20", "mine.margin=0.01")
    expected = [[text for gap, text in own[2:20] if gap > 0.01][:3] for own in ranked]
    assert rows == [
        {"query": query, "pos": [text], "neg": neg} for (query, text), neg in zip(PAIRS, expected, strict=True)
    ]
    assert {0, 3} <= set(map(len, expected))


def test_random_ones_come_from_the_range(run, ranked):
    rows = run("mine.negatives=2", "mine.range_max=9", "mine.margin=null", "mine.sampling=random")
    places = [
        [text for _, text in own].index(text) for row, own in zip(rows, ranked, strict=True) for text in row["neg"]
    ]
    assert (len(places), set(places)) == (80, set(range(9)))


def test_held_out_passages_are_no_negatives_of_training_rows(run, tmp_path):
    rows = run("data.split.validation=0.4", "mine.margin=null")
    module = embed_module(tmp_path / "mined.jsonl", split=ldata.HashSplit(0.4))
    held_out = {rows[row]["pos"][0] for row in row_ids(epoch_of(module, "validation"))}
    assert held_out
    assert not held_out & {text for row in row_ids(epoch_of(module)) for text in rows[row]["neg"]}
    assert {len(row["neg"]) for row in rows} == {7}


def write_teacher(folder, base, seed=0):
    torch.manual_seed(seed)
    teacher = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).eval()
    tokenizer = AutoTokenizer.from_pretrained(base)
    for part in (teacher, tokenizer):
        part.save_pretrained(folder)
    return teacher, tokenizer


def test_a_teacher_scores_every_text_and_vetoes_negatives(run, ranked, tiny_model, tmp_path):
    teacher, tokenizer = write_teacher(tmp_path / "teacher", tiny_model())
    rows = run(
        "mine.negatives=2",
        "mine.range_max=8",
        "mine.margin=null",
        "mine.cross_encoder=teacher",
        "mine.teacher_margin=0.02",
    )
    for row, own in zip(rows, ranked, strict=True):
        texts = [*row["pos"], *(text for _, text in own[:8])]
        scores = {text: teacher(**tokenizer(row["query"], text, return_tensors="pt")).logits.item() for text in texts}
        assert row["neg"] == [text for text in texts[1:] if scores[text] < scores[texts[0]] - 0.02][:2]
        assert row["pos_scores"] + row["neg_scores"] == pytest.approx(
            [scores[text] for text in row["pos"] + row["neg"]], abs=1e-4
        )
    assert embed_module(tmp_path / "mined.jsonl").report()["tasks"]["mined"]["rows_with_scores"] == 40


def test_a_folder_keeps_its_tasks_splits_and_fields(run, tmp_path):
    classes = embed_rows(3, "symmetric_class", category=None)
    for name, rows in {
        "qa_train": embed_rows(1, negatives=1),
        "qa_dev": embed_rows(1, tag="dev"),
        "intents": classes,
    }.items():
        write_rows(tmp_path / f"data/{name}.jsonl", rows)
    (tmp_path / "more.txt").write_text("A further passage.\n\n")
    run("data.source.path=data", "mine.output=out", "mine.margin=null", "mine.corpus=more.txt")
    before, after = (
        embed_module(tmp_path / name, split=ldata.GivenSplit()).report()["tasks"] for name in ("data", "out")
    )
    assert {name: task["rows"] for name, task in before.items()} == {name: task["rows"] for name, task in after.items()}
    assert list(map(json.loads, (tmp_path / "out/intents.jsonl").read_text().splitlines())) == classes
    [row] = embed_rows(1, negatives=1, category=None)
    assert json.loads((tmp_path / "out/qa/train.jsonl").read_text()) == row | {
        "neg": [*row["neg"], "A further passage."]
    }
    assert "Give a folder" in run("data.source.path=data", status=2)


def test_mistakes(run, tiny_model, tmp_path):
    assert "mine.range_max" in run("mine.range_min=99", status=2)
    assert "no head that scores" in run(f"mine.cross_encoder={tiny_model()}", status=2)
    assert "Did you mean mine.negatives" in run("mine.negative=1", status=2)
    for several in ("trainer=ddp", "trainer.devices=2"):
        assert "torchrun --nproc-per-node gpu -m ldata.mine" in run(several, status=2)
    assert "data.cache_dir is a writable folder" in run("data.cache_dir=pairs.csv/cache", status=2)
    (tmp_path / "scratch").symlink_to(tmp_path / "not mounted")
    assert "nothing can be written in" in run("mine.output=scratch/mined.jsonl", status=2)
    (tmp_path / "mined.jsonl").touch()
    assert "mined.jsonl exists" in run(status=2)


def test_the_first_releases_calls_give_the_commands_file(run, ranked, tmp_path):
    run()
    data = embed_module(tmp_path / "pairs.csv")
    options = Mining(str(tmp_path / "own.jsonl"))
    [(path, inputs)] = options.targets(ldata.pipeline_of(data).scan().inputs).items()
    embedder = ldata.Embedder.load(tmp_path / "export")
    Miner(options=options, data=data, embedder=embedder, device=torch.device("cpu")).write(path, inputs)
    assert path.read_bytes() == (tmp_path / "mined.jsonl").read_bytes()
    with pytest.raises(ldata.UserError, match=r"own.jsonl exists"):
        options.targets(inputs)


@pytest.mark.parametrize("options", [[], ["data.tasks.data.type=normal"]])
def test_a_beir_task_is_mined_against_its_corpus_and_no_query_is_its_own_negative(run, tmp_path, options):
    corpus = ["red", "green", "blue", "stone", "red"]
    write_rows(tmp_path / "beir/corpus.jsonl", [{"_id": f"d{n}", "text": text} for n, text in enumerate(corpus)])
    write_rows(tmp_path / "beir/queries.jsonl", [{"_id": "q", "text": "blue"}])
    write_rows(tmp_path / "beir/qrels/train.jsonl", [{"query-id": "q", "corpus-id": "d1", "score": 1}])
    [row] = run("data.source.path=beir", "mine.margin=null", *options)
    assert (row["pos"], sorted(row["neg"])) == (["green"], ["red", "stone"])


def test_all_embeddings_are_read_once_for_many_blocks_of_rows(run, monkeypatch):
    read, windows = embeddings.PassageEmbeddings.read, []

    def noting(self, passages):
        if len(passages) == 9:  # more than the positives of a block
            windows.append(int(passages[0]))
        return read(self, passages)

    monkeypatch.setattr(embeddings.PassageEmbeddings, "read", noting)
    run()
    assert windows == [0, 9, 18, 27] * 2  # for the six blocks


def test_memory_does_not_grow_with_the_texts(ranked, tmp_path, monkeypatch):
    """tracemalloc sees Python's and NumPy's memory, and so any list of rows, texts or ids."""
    monkeypatch.setattr("ldata.sources.inputs.PART_BYTES", 1 << 16)
    for size in ("texts._TEXTS_AT_ONCE", "mining.rows._READ_AT_ONCE", "mining.miner._ROWS_AT_ONCE"):
        monkeypatch.setattr(f"ldata.recipes.embed_same_task.{size}", 16)
    embedder, peaks = ldata.Embedder.load(tmp_path / "export"), []
    for count in (8, 150, 600):  # the first fills what is cached
        rows = ({"query": f"q {n}", "pos": f"{n} {'x' * 8000}"} for n in range(count))
        data = embed_module(write_rows(tmp_path / f"{count}.jsonl", rows))
        miner = Miner(Mining("unused", negatives=1, range_max=1), data, embedder, torch.device("cpu"))
        tracemalloc.start()
        miner.write(tmp_path / "out.jsonl", ldata.pipeline_of(data).scan().inputs)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 450 * 8000 / 4


def in_small_pieces(diary, dies_after=None, **options):
    """Stands in for `Mining` in a rank. It notes each piece that is begun and kept, and kills the rank after one."""
    for patch in SMALL_PIECES:
        setattr(*patch)
    keep = work.Work.keep

    def note(*words):
        with Path(diary).open("a") as file:
            file.write(json.dumps(words) + "\n")

    def keep_and_note(self, key, compute):
        piece = f"{self.cache.key} {key}"
        keep(self, key, lambda: note("begun", piece, self.replicas.index) or compute())
        note("kept", piece, self.replicas.index)
        if str(key) == dies_after and Path("out/a.jsonl").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    work.Work.keep = keep_and_note
    return Mining(**options)


def test_any_ranks_and_any_kills_give_the_same_files_and_repeat_no_piece(run, tiny_model, tmp_path):
    write_rows(tmp_path / "data/a.jsonl", embed_rows(9, negatives=0))
    write_rows(tmp_path / "data/b.jsonl", embed_rows(40, negatives=1, positives=2, tag="b"))
    settings = ["data.source.path=data", "data.split.validation=0.3", "mine.sampling=random", "mine.range_max=12"]
    run(*settings, "mine.output=whole")

    settings += ["+data=embed_same_task", "+mine=default", f"model.name={tiny_model()}", "mine.output=out"]
    settings += ["mine._target_=tests.recipes.embed_same_task.test_mining.in_small_pieces", "+mine.diary=diary"]
    for ranks, piece in ((2, ["embeddings", 5]), (1, ["mined rows", 1])):
        with Job("mine", [[*settings, f'+mine.dies_after="{piece}"']] * ranks) as job:
            wait([rank.sentinel for rank in job.ranks])
        assert set(job.statuses()) == {-signal.SIGKILL}
        assert not (tmp_path / "out/b.jsonl").exists()
    with Job("mine", [[*settings, "trainer=ddp"]] * 2) as job:
        assert job.statuses() == [0, 0]

    for name in ("a.jsonl", "b.jsonl"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    kept, work_of_ranks = set(), set()
    for event, piece, rank in map(json.loads, (tmp_path / "diary").read_text().splitlines()):
        if event == "kept":
            kept.add(piece)
        else:
            assert piece not in kept
            work_of_ranks |= {(name, rank) for name in ("embeddings", "mined rows") if name in piece}
    assert len(work_of_ranks) == 4
    assert store_folders(Path(os.environ["LDATA_CACHE"])) == []


def test_ranks_without_a_common_cache_are_refused(run, tiny_model, tmp_path):
    settings = ["+data=embed_same_task", "+mine=default", f"model.name={tiny_model()}", "data.source.path=pairs.csv"]
    by_rank = [[*settings, "mine.output=mined.jsonl", f"data.cache_dir=cache{rank}"] for rank in range(2)]
    with Job("mine", by_rank, tmp_path / "log") as job:
        assert job.statuses() == [2, 2]
    assert "Rank 1 does not see the work of rank 0" in (tmp_path / "log").read_text()


class Shouting(ldata.EmbedSameTaskDataModule):
    shouts = False

    def parse(self, row):
        return super().parse({name: text.upper() for name, text in row.items()} if self.shouts else row)


def test_only_the_work_of_the_same_options_data_and_weights_is_reused(run, tiny_model, tmp_path, monkeypatch, capsys):
    computed = Counter()
    compute_and_keep = derived_cache._compute_and_keep

    def counting(path, compute):
        computed[getattr(compute, "func", compute).__name__] += 1
        return compute_and_keep(path, compute)

    def full_disk(path):
        raise OSError("No space left on device")

    def mined_again(*overrides):
        """Returns whether a start, which then cannot write its output, has mined any block."""
        computed.clear()
        assert "A rerun keeps the work" in run(*settings, *overrides, status=2)
        assert computed["mine_block"] in (0, 2)
        return computed["mine_block"] > 0

    monkeypatch.setattr(derived_cache, "_compute_and_keep", counting)
    monkeypatch.setattr(miner, "open_whole", full_disk)
    pairs = [{"query": query, "pos": text} for query, text in PAIRS[:9]]
    write_rows(tmp_path / "few.jsonl", pairs)
    (tmp_path / "more.txt").write_text("A further passage.")
    write_teacher(tmp_path / "model", tiny_model())
    write_teacher(tmp_path / "teacher", tiny_model())
    settings = ["data.source.path=few.jsonl", "mine.corpus=more.txt", "model.name=model", "mine.negatives=1"]
    settings += [f"data.tokenizer.name={tiny_model()}"]
    assert mined_again()
    assert not mined_again()
    assert computed["read"] == computed["_embed"] == 0
    assert stores.main([]) == 0
    assert f"unfinished mining for {tmp_path / 'mined.jsonl'}" in capsys.readouterr().out

    options = ["mine.margin=0.1", "seed=1", "data.split.validation=0.5", "data.collator.passage_max_len=5"]
    options += ["data.query_prefix=Q", "model.sentence_pooling_method=cls", "mine.cross_encoder=teacher"]
    assert [option for option in options if not mined_again(option)] == []
    write_teacher(tmp_path / "teacher", tiny_model(), seed=1)
    assert mined_again("mine.cross_encoder=teacher")
    model, _ = write_teacher(tmp_path / "model", tiny_model())
    model.bert.embeddings.LayerNorm.bias.data[0] += 1
    model.save_pretrained(tmp_path / "model")
    assert mined_again()
    (tmp_path / "more.txt").write_text("Another passage.")
    assert mined_again()
    write_rows(tmp_path / "few.jsonl", pairs[::-1])
    assert mined_again()

    subclass = f"data._target_={__name__}.Shouting"
    assert not mined_again(subclass)
    monkeypatch.setattr(Shouting, "shouts", True)
    assert mined_again(subclass)

    (tmp_path / "mined.jsonl").write_text("Another's file.")
    assert "mined.jsonl exists" in run(*settings, status=2)
    assert (tmp_path / "mined.jsonl").read_text() == "Another's file."
