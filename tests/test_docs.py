"""The docs' examples run, their commands compose, their links lead somewhere, and they name every option."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import ldata
from ldata import mine, preview
from ldata.runner.config import CONFIG_DIR, compose
from ldata.runner.hints import choices_in
from tests import kills
from tests.ranks import run_on_two_ranks
from tests.support import embed_rows, instruct_rows, metrics_of, summary_rows, toy_rows, write_rows

ROOT = Path(__file__).parent.parent
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(language, pages=PAGES):
    return {
        f"{page}-{number}": code
        for page in pages
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL))
    }


FILES = {
    found[1]: code for code in blocks("(?:python|yaml)").values() if (found := re.search(r"(?m)^# (\S+\.\w+)$", code))
}
EXAMPLES = {name: code for name, code in blocks("python").items() if not code.startswith("#")}
COMMANDS = [
    shlex.split(line, comments=True)[2:]
    for code in blocks("bash").values()
    for line in code.replace("\\\n", " ").splitlines()
    if re.match(r"python -m ldata\.\w+ +(\+|data)", line) and "[overrides]" not in line
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A user's, with the files that the docs write or read."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    write_rows(tmp_path / "my_tasks" / "a.jsonl", embed_rows(30))
    write_rows(tmp_path / "faq.jsonl", [{"question": row["text"], "answers": [row]} for row in toy_rows(9)])
    write_rows(tmp_path / "texts.jsonl", toy_rows(9))
    write_rows(tmp_path / "alpaca.jsonl", instruct_rows(9))
    write_rows(tmp_path / "posts.jsonl", summary_rows(9))
    labelled = [row | {"label": "good" if "r" in row["text"].split()[2] else "bad"} for row in toy_rows(90)]
    write_rows(tmp_path / "reviews.jsonl", labelled)
    questions = [{"question_text": row["text"], "responses": [{"response_text": "So."}]} for row in toy_rows(9)]
    write_rows(tmp_path / "stories.jsonl", [{"document": "Once upon a time.", "questions": questions}])
    yield tmp_path
    sys.modules.pop("classify", None)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_python_examples_run(name, folder, command, tiny_model):
    names = {"__name__": "example", "ldata": ldata, "texts": ["one", "two"]}
    if "run/export" in EXAMPLES[name]:
        assert (
            command("+data=embed_same_task", f"model.name={tiny_model()}", "output_dir=run", "trainer.max_steps=1")[0]
            == 0
        )
    exec(EXAMPLES[name], names)
    if "embedder" in names:
        assert names["embedder"].embed_passages(["one"]).shape == (1, 16)
    else:
        assert len((names["batch"] if "batch" in names else names["dm"].batch_at(0))["row_ids"]) > 1


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_the_commands_compose(words, folder):
    name, *overrides = words
    config_dir = overrides.pop() if "--config-dir" in overrides else None
    overrides = [word for word in overrides if word != "--config-dir"]
    overrides[:0] = [f"+{group}={choice}" for group, choice in mine.CHOICES.items() if name == "ldata.mine"]
    config = compose(overrides, config_dir, "preview" if name == "ldata.preview" else "train")
    assert OmegaConf.to_container(config, resolve=True)["data"]["_target_"]


def test_the_sixth_recipe_is_short_passes_the_check_and_trains_alike_on_two_ranks(folder, command, tiny_model):
    assert sum(len(FILES[name].splitlines()) for name in ("classify.py", "my_configs/data/classify.yaml")) < 60
    assert len(EXAMPLES["subclassing-0"].splitlines()) <= 10
    settings = ["data.source.path=reviews.jsonl", f"model.name={tiny_model()}", "data.split.validation=0.2"]
    settings += ["data.sampler.batch_size=7"]
    ldata.testing.check_datamodule(ldata.from_config("classify", settings, config_dir="my_configs"))

    settings = ["--config-dir", "my_configs", "+data=classify", *settings]
    shown = command(*settings, main=preview.main, root="preview")[1]
    assert re.search(r"reviews.jsonl, line \d+; label: [01]\n  inputs \(\d tokens\) \[CLS\] row", shown)

    assert command(*settings, "output_dir=learnt", "trainer.max_epochs=10", "model.lr=0.02", "monitor=val/loss")[0] == 0
    assert metrics_of("learnt")["val/accuracy"] > 0.7
    assert '"good"' in Path("learnt/export/config.json").read_text()

    settings += ["optimizer=sgd", "model.dropout=0", "model.lr=0.05", "trainer.gradient_clip_val=null"]
    assert command(*settings, "output_dir=one")[0] == 0
    run_on_two_ranks("train", *settings, "output_dir=two", "model.micro_batch_tokens=16")
    assert kills.largest_difference("one", "two") < 1e-5 < kills.largest_difference("one", "learnt")
    assert metrics_of("two") == pytest.approx(metrics_of("one"), abs=1e-4)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
        assert anchor in ("", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)), target


def test_every_option_of_a_config_file_is_named():
    def keys(node):
        for key, value in node.items():
            yield from keys(value) if isinstance(value, dict) else [key]

    words = set(re.findall(r"\w+", " ".join(path.read_text() for path in PAGES.values())))
    groups = [group for group in choices_in([CONFIG_DIR]) if group not in ("experiment", "logger", "trainer")]
    files = [file for group in groups for file in CONFIG_DIR.glob(f"{group}/*.yaml")]
    options = {key for file in files for key in keys(OmegaConf.to_container(OmegaConf.load(file)))}
    assert options - words == {"defaults"} - words
