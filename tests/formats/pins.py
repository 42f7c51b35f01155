"""Records what a release of ldata stores, so that `test_releases.py` can hold later code to it.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/formats/pins.py NAME

It writes `releases/NAME.txt`, which lists the release's public names and configs, and `releases/NAME.tar.xz`:

    recorded.json        for each case, its overrides and some of its batches
    cache/               the `stores/` and `sources/` that the release prepared
    data/, models/       the sources, and two tiny models with their tokenizers
    user_recipes.py      a user's subclasses, whose config is in configs/
    half/CASE/           a run that was stopped half-way
    final/CASE/          the weights and the export of the same run when it is not stopped

This file and the test use only public names, because they must work unchanged with every release.
"""

import contextlib
import inspect
import json
import re
import runpy
import shutil
import sys
import tarfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import hydra
import pytorch_lightning
import tokenizers
import torch
import transformers
from omegaconf import OmegaConf

import ldata

RELEASES = Path(__file__).resolve().parent / "releases"
# The cache's `sources/` is keyed by absolute paths, so every recording is made in this one folder.
RECORDING_FOLDER = Path("/tmp/ldata-release")
PACKAGE = Path(ldata.__file__).parent

HALF_WAY, ALL_STEPS = 2, 4
ROWS_OF_A_SAMPLE = 20
COPIES = 250  # a store with this many shards keeps results in `derived/`

ENCODER, DECODER = "model.name=models/encoder", "model.name=models/decoder"
SHORT_TEXTS = ["data.collator.query_max_len=48", "data.collator.passage_max_len=32", "data.train_group_size=3"]
WITH_EXAMPLES = [
    "data.collator.query_max_len=256",
    "data.collator.passage_max_len=32",
    "data.collator.example_query_max_len=16",
    "data.collator.example_passage_max_len=16",
    "data.train_group_size=3",
]
PACKED = ["data/collator=packed", "data.max_length=256"]
MIXTURE = ["data.tasks.retrieval.weight=2", "data.max_example_num_per_dataset=12"]

# Each case is a recipe, a folder under data/, and overrides.
TRAINED = {
    "embed_same_task": ("embed_same_task", "embed_same_task", [ENCODER, *SHORT_TEXTS, *MIXTURE]),
    "embed_with_examples": ("embed_same_task", "embed_same_task", [DECODER, *WITH_EXAMPLES]),
    "bert_corpus": ("bert_corpus", "corpus", [ENCODER, "data.max_length=48"]),
    "retromae": ("retromae", "corpus", [ENCODER, "data.max_seq_length=48", "data.sampler.block_size=8"]),
    "summarize": ("summarize", "summarize", [DECODER, "data.query.length=96"]),
    "instruct": ("instruct", "instruct", [DECODER, "data.template=alpaca", "data.max_length=256"]),
    "instruct_packed_lora": ("instruct", "instruct", [DECODER, *PACKED, "model/lora=default", "model.lora.rank=2"]),
    "user_parse": (
        "embed_same_task",
        "embed_same_task",
        [ENCODER, *SHORT_TEXTS, "data._target_=user_recipes.Questions"],
    ),
    "user_recipe": ("lengths", "corpus", [ENCODER]),
}
LARGE = {
    "large_embed_same_task": ("embed_same_task", "copies_of_embed_same_task", [ENCODER, *SHORT_TEXTS]),
    "large_corpus": ("bert_corpus", "copies_of_corpus", [ENCODER, "data.max_length=64"]),
    "large_instruct_packed": ("instruct", "copies_of_instruct", [DECODER, *PACKED]),
}
SHARED_OVERRIDES = ["data.cache_dir=cache", "data.num_proc=1", "data.sampler.batch_size=4", "data.split.validation=0.3"]
# SGD does not magnify rounding errors as Adam does, and its momentum puts the optimiser's state to the test.
TRAINING_OVERRIDES = [
    "optimizer=sgd",
    "optimizer.momentum=0.5",
    "optimizer.schedule=constant",
    "optimizer.warmup=0",
    "model.lr=0.05",
    "logger=none",
    "trainer.accelerator=cpu",
    "trainer.limit_val_batches=0",
    "trainer.limit_test_batches=0",
]

USER_CONFIG = """\
# @package _global_
defaults:
  - _base@data

data:
  _target_: user_recipes.Lengths
  long_from: 320
  max_length: 24
model:
  _target_: user_recipes.LengthClassifier
  name: ???
  lr: 1e-4
  optimizer: ${optimizer}
"""
CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


# What the recorder and the test both do. The working folder is the one that the archive holds.


def run_command(module, *arguments):
    """Runs `python -m MODULE ARGUMENTS...` in this process, which spares its imports."""
    with mock.patch.object(sys, "argv", [module, *arguments]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found in sys.modules")
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(f"{module} ended with status {stop.code}, and printed why.") from None


def train(case, output_dir, steps):
    """Trains up to that step, going on from the checkpoint in `output_dir` if there is one."""
    overrides = [f"+data={case['recipe']}", f"data.source.path={case['source']}", *case["overrides"], *case["training"]]
    overrides += [f"output_dir={output_dir}", f"trainer.max_steps={steps}", "resume=auto"]
    run_command("ldata.train", *overrides, "--config-dir", "configs")


def data_module(case, *overrides):
    """Returns the data module of a case. The overrides take precedence over its own."""
    overrides = [f"data.source.path={case['source']}", *case["overrides"], *overrides]
    return ldata.from_config(case["recipe"], overrides, config_dir="configs")


def checkpoint_of(output_dir):
    return torch.load(Path(output_dir, "checkpoints/last.ckpt"), weights_only=True)


def batches_of(data):
    """Returns three batches as one flat dict of JSON values, with keys such as "validation/row_ids"."""
    batches = {
        "training": data.batch_at(0),
        "second rank in a later epoch": data.batch_at(1, epoch=3, rank=1, world_size=2),
        "validation": data.batch_at(0, split="validation"),
    }
    return {key: as_json(value) for key, value in leaves(batches, "/")}


def leaves(mapping, separator):
    """Yields each value in nested mappings that is no mapping itself, after the keys that lead to it."""
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            for inner_key, leaf in leaves(value, separator):
                yield f"{key}{separator}{inner_key}", leaf
        else:
            yield key, value


def as_json(value):
    def describe_array(array):
        return {"dtype": str(array.dtype), "values": array.tolist()}

    return json.loads(json.dumps(value, default=describe_array))


def public_attributes(data):
    """Returns the public names in `vars(data)`, without those that Lightning puts there."""
    lightnings = vars(pytorch_lightning.LightningDataModule())
    return sorted(name for name in vars(data) if not name.startswith("_") and name not in lightnings)


# The public surface. Each function returns a dict from a label to its words, which is one line of NAME.txt.


def public_names():
    """Returns the parameters of each public name, and of each public member of ldata's classes."""
    found = {"ldata.testing.check_datamodule": parameters_of(ldata.testing.check_datamodule)}
    for name in ldata.__all__:
        value = getattr(ldata, name)
        found[f"ldata.{name}"] = parameters_of(value)
        if inspect.isclass(value):
            for member in members_of(value):
                found[f"ldata.{name}.{member}"] = parameters_of(getattr(value, member, None))
    return found


def members_of(cls):
    """Returns the public members that ldata gives a class. Those of Lightning stay whether it overrides them or not."""
    inherited = {member for base in cls.__mro__ if not is_ldatas(base) for member in vars(base)}
    return [member for member in dir(cls) if not member.startswith("_") and member not in inherited]


def is_ldatas(cls):
    return cls.__module__.partition(".")[0] == "ldata"


def parameters_of(value):
    """Returns the names of the parameters. One that can be passed by position has that position, as in "source@0"."""
    if inspect.isclass(value) and issubclass(value, dict):  # a TypedDict, which describes a batch
        return sorted(value.__annotations__)
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # it is not callable, or is built in
        return []
    words = []
    for position, parameter in enumerate(item for item in parameters if item.name != "self"):
        if parameter.kind is parameter.KEYWORD_ONLY:
            words.append(parameter.name)
        elif parameter.kind is parameter.VAR_KEYWORD:
            words += [name for name in inherited_keywords(value) if name not in words]
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            words.append(f"{parameter.name}@{position}")
    return [word for word in words if not word.startswith("_")]


def inherited_keywords(value):
    """Returns the keywords that a class's `**options` pass on to the constructors of ldata's base classes."""
    names = {}
    for base in getattr(value, "__mro__", ())[1:]:
        if is_ldatas(base) and "__init__" in vars(base):
            parameters = inspect.signature(base.__init__).parameters.values()
            names |= dict.fromkeys(item.name for item in parameters if item.kind is item.KEYWORD_ONLY)
    return list(names)


def config_folder():
    """Returns ldata's configs, which are inside the package in a wheel and beside it in a checkout."""
    if (PACKAGE / "configs").is_dir():
        return PACKAGE / "configs"
    return PACKAGE.parent / "configs"


def config_keys():
    """Returns the keys of each config file, with those that it takes from the files in its `defaults`."""
    folder, found = config_folder(), {}
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        for path in sorted(folder.rglob("*.yaml")):
            name = path.relative_to(folder).with_suffix("").as_posix()
            keys = []
            if not name.startswith("experiment/"):  # an experiment only sets the keys of other files
                keys = [key for key, _ in leaves(OmegaConf.to_container(hydra.compose(name)), ".")]
            found[f"configs/{name}.yaml"] = sorted(keys)
    return found


def config_targets():
    """Returns each `_target_` of the configs. A run saves them, so they must go on naming something."""
    texts = [path.read_text() for path in config_folder().rglob("*.yaml")]
    return {f"_target_ {target}": [] for text in texts for target in re.findall(r"_target_: ([\w.]+)", text)}


def write_surface(path):
    surface = public_names() | config_keys() | config_targets()
    lines = [f"# The public names and configs of {path.stem}. NAME@N is a parameter that may be passed at position N."]
    lines += [" ".join([f"{label}:", *surface[label]]) for label in sorted(surface)]
    path.write_text("\n".join(lines) + "\n")


def read_surface(path, prefix):
    """Returns the lines whose label starts with `prefix`."""
    lines = [line.partition(":") for line in path.read_text().splitlines() if line.startswith(prefix)]
    return {label: words.split() for label, _, words in lines}


# Recording


def write_sources():
    """Copies the start of each bundled sample, and makes large sources from many copies of a few rows."""
    samples = PACKAGE / "samples"
    for sample in samples.glob("*/*.jsonl"):
        write_first_rows(sample, Path("data", sample.relative_to(samples)), ROWS_OF_A_SAMPLE)
    for sample in ("embed_same_task/retrieval.jsonl", "corpus/nature.jsonl", "instruct/train.jsonl"):
        for number in range(COPIES):
            write_first_rows(samples / sample, Path(f"data/copies_of_{Path(sample).parent}/copy{number}.jsonl"), 6)


def write_first_rows(source, target, count):
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(b"".join(source.read_bytes().splitlines(keepends=True)[:count]))


def write_models():
    """Saves a BERT and a Llama with random weights, each with a tokenizer that is trained on the samples."""
    files = sorted(str(path) for path in PACKAGE.glob("samples/*/*.jsonl"))
    size = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    size["initializer_range"] = 0.3  # with the usual 0.02, so small a model would hardly attend to anything
    torch.manual_seed(0)

    word_pieces = tokenizers.BertWordPieceTokenizer()
    word_pieces.train(files, vocab_size=300, show_progress=False)
    tokenizer = transformers.BertTokenizer(vocab=word_pieces.get_vocab())
    tokenizer.save_pretrained("models/encoder")
    config = transformers.BertConfig(vocab_size=len(tokenizer), max_position_embeddings=64, **size)
    transformers.BertForMaskedLM(config).save_pretrained("models/encoder")

    byte_pairs = tokenizers.ByteLevelBPETokenizer()
    byte_pairs.train(files, vocab_size=400, special_tokens=["<pad>", "<start>", "<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(byte_pairs.to_str()),
        pad_token="<pad>",
        eos_token="<end>",
        chat_template=CHAT_TEMPLATE,
    )
    tokenizer.save_pretrained("models/decoder")
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **size)
    transformers.LlamaForCausalLM(config).save_pretrained("models/decoder")


def write_user_code():
    shutil.copy(RELEASES.parent / "user_recipes.py", "user_recipes.py")
    Path("configs/data").mkdir(parents=True)
    Path("configs/data/lengths.yaml").write_text(USER_CONFIG)


def record_case(name, recipe, source, overrides):
    """Prepares a case and, unless it is a large one, trains it. Returns its entry in `recorded.json`."""
    case = {"recipe": recipe, "source": f"data/{source}", "overrides": [*SHARED_OVERRIDES, *overrides]}
    case["has_user_code"] = name.startswith("user_")
    data = data_module(case)
    case["attributes"] = public_attributes(data)
    case["batches"] = batches_of(data)
    data.report()  # a large store keeps the report's counts too
    if name in LARGE:
        return case

    case["training"] = list(TRAINING_OVERRIDES)
    if name != "user_recipe":  # that one keeps its dropout, which pins the seed of each step
        case["training"].append("model.dropout=0")
    train(case, f"half/{name}", HALF_WAY)
    train(case, f"final/{name}", ALL_STEPS)
    torch.save(checkpoint_of(f"final/{name}")["state_dict"], f"final/{name}/weights.pt")
    return case


def write_archive(path):
    """Packs what the tests need. Every file gets the time 0, and no owner."""
    patterns = ["recorded.json", "user_recipes.py", "configs/**/*", "data/**/*", "models/**/*"]
    patterns += ["cache/sources/*", "cache/stores/**/*", "half/*/config.yaml", "half/*/checkpoints/last.ckpt"]
    patterns += ["half/*/export/model.safetensors", "final/*/weights.pt", "final/*/export/model.safetensors"]
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for pattern in patterns:
            for file in sorted(Path().glob(pattern)):
                if file.is_file() and file.suffix != ".lock":
                    entry = tarfile.TarInfo(file.as_posix())
                    entry.size = file.stat().st_size
                    with file.open("rb") as content:
                        archive.addfile(entry, content)


def record(release):
    archive = RELEASES / f"{release}.tar.xz"
    if archive.exists():
        sys.exit(f"{archive} exists, and a release is recorded only once.")
    if RECORDING_FOLDER.exists():
        sys.exit(f"The recording is made in {RECORDING_FOLDER}, which exists. Move it away.")
    RELEASES.mkdir(exist_ok=True)
    RECORDING_FOLDER.mkdir()
    sys.path.insert(0, str(RECORDING_FOLDER))
    torch.set_num_threads(1)
    try:
        with contextlib.chdir(RECORDING_FOLDER):
            write_sources()
            write_models()
            write_user_code()
            recorded = {
                "python": list(sys.version_info[:2]),
                "folder": str(Path.cwd()),
                "steps": [HALF_WAY, ALL_STEPS],
                "cases": {name: record_case(name, *case) for name, case in (TRAINED | LARGE).items()},
            }
            Path("recorded.json").write_text(json.dumps(recorded))
            write_surface(RELEASES / f"{release}.txt")
            write_archive(archive)
    finally:
        shutil.rmtree(RECORDING_FOLDER)
    print(f"Recorded the ldata in {PACKAGE} as {archive}, which has {archive.stat().st_size:,} bytes.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    record(sys.argv[1])
