"""What a release left on disk must serve the current code. `pins.py` records it, and says what an archive holds."""

import json
import logging
import shutil
import sys
import tarfile
import warnings
from functools import cache
from pathlib import Path

import hydra
import pytest
import torch
from safetensors.torch import load_file

from tests.formats import pins

RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in pins.RELEASES.glob("*.tar.xz"))
TOLERANCE = 1e-5  # for weights, since another processor or order of additions rounds differently


@cache
def recording_of(release):
    with tarfile.open(pins.RELEASES / f"{release}.tar.xz") as archive:
        return json.load(archive.extractfile("recorded.json"))


def for_cases(is_wanted=lambda name, case: True):
    """Runs a test for those cases of every release. The test may ask for `release`, `name` and `case`."""
    chosen = []
    for release in RELEASES:
        for name, case in recording_of(release)["cases"].items():
            if is_wanted(name, case):
                chosen.append(pytest.param(release, name, id=f"{release}-{name}"))
    return pytest.mark.parametrize(("release", "name"), chosen)


def is_trained(name, case):
    return "training" in case


@pytest.fixture
def case(release, name, tmp_path, monkeypatch):
    """Unpacks the release's archive into the working folder, and returns what it recorded about one case."""
    recording = recording_of(release)
    case = recording["cases"][name]
    if case["has_user_code"] and list(sys.version_info[:2]) != recording["python"]:
        version = ".".join(map(str, recording["python"]))
        pytest.skip(f"The key of a subclass's store covers its compiled code, which is that of Python {version}.")

    def is_needed(entry):
        return not entry.name.startswith("data/") or entry.name.startswith(f"{case['source']}/")

    with tarfile.open(pins.RELEASES / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter(is_needed, archive), filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # The commands change these for the whole process.
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    for attribute in ("handlers", "propagate"):
        monkeypatch.setattr(logging.getLogger("ldata"), attribute, getattr(logging.getLogger("ldata"), attribute))
    yield case
    sys.modules.pop("user_recipes", None)


def as_released(case):
    """Returns the overrides for the encoding that a release had, where the recipe has a later one by now."""
    return ["data.encoding_version=1"] if case["recipe"] == "instruct" else []


def stored_files():
    """Returns the inode of each file in the stores. A file that is written again gets another one."""
    paths = Path("cache/stores").rglob("*")
    return {str(path): path.stat().st_ino for path in paths if path.is_file() and path.suffix != ".lock"}


def assert_same_batches(data, case):
    """A batch may have gained keys since the release."""
    batches = pins.batches_of(data)
    for key, expected in case["batches"].items():
        assert batches[key] == expected, key


def assert_same_weights(weights, expected):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=TOLERANCE)


def exported(output_dir):
    return load_file(f"{output_dir}/export/model.safetensors")


def missing_from(current, pinned):
    """Returns the pinned labels and words that are gone. A keyword may have gained a position."""
    missing = []
    for label, words in pinned.items():
        if label not in current:
            missing.append(label)
            continue
        present = {*current[label], *(word.partition("@")[0] for word in current[label])}
        missing += [f"{label}: {word}" for word in words if word not in present]
    return missing


def test_the_first_release_is_among_those_that_are_checked():
    assert "d507f28" in RELEASES


@for_cases(is_trained)
def test_a_store_opens_from_another_folder_and_gives_the_same_batches(case):
    before = stored_files()
    data = pins.data_module(case, *as_released(case))
    assert set(case["attributes"]) <= set(vars(data)), "a subclass's key covers only what is in vars(self)"
    assert_same_batches(data, case)
    assert stored_files() == before, "the data was prepared again"


@for_cases()
def test_a_store_opens_without_its_source(release, case):
    shutil.rmtree("data")
    path_at_the_time = f"{recording_of(release)['folder']}/{case['source']}"
    data = pins.data_module(case, f"data.source.path={path_at_the_time}", "data.source.prepared_only=true")
    assert_same_batches(data, case)


@for_cases()
def test_preparing_again_gives_the_same_key_and_batches(case):
    """For a large store, this also computes the splits and packs that `derived/` would otherwise supply."""
    assert_same_batches(pins.data_module(case, "data.cache_dir=empty", *as_released(case)), case)
    [store] = Path("empty/stores").iterdir()
    assert Path("cache/stores", store.name).is_dir()


@for_cases(lambda name, case: is_trained(name, case) and as_released(case))
def test_a_later_encoding_gives_the_same_batches_where_they_were_right_and_leaves_the_store_alone(case):
    before = stored_files()
    assert_same_batches(pins.data_module(case), case)
    assert stored_files().items() > before.items()


@for_cases(lambda name, case: not is_trained(name, case))
def test_a_large_store_uses_the_results_in_derived(case):
    before = stored_files()
    data = pins.data_module(case, *as_released(case))
    assert_same_batches(data, case)
    data.report()
    assert stored_files() == before, "something was tokenised or computed again"

    # The files were unpacked with the time 0, and ldata notes the use of one by setting its time.
    results = {path: path.stat().st_mtime > 0 for path in Path("cache/stores").glob("*/derived/*.arrow")}
    used_folders = {path.parent for path, is_used in results.items() if is_used}
    assert len(used_folders) == 1, "no result was read"
    assert [path.name for path, is_used in results.items() if path.parent in used_folders and not is_used] == []


@for_cases(is_trained)
def test_a_checkpoint_resumes_to_the_same_weights(release, name, case, capsys):
    half_way, all_steps = recording_of(release)["steps"]
    start, expected = pins.checkpoint_of(f"half/{name}")["state_dict"], torch.load(f"final/{name}/weights.pt")
    moved = max((expected[key] - start[key]).abs().max().item() for key in expected)
    assert moved > 100 * TOLERANCE, "the remaining steps change too little for this test to mean anything"

    before = stored_files()
    pins.train(case, f"half/{name}", all_steps)
    assert f"after step {half_way}" in capsys.readouterr().out, "the run started afresh"
    assert_same_weights(pins.checkpoint_of(f"half/{name}")["state_dict"], expected)
    assert_same_weights(exported(f"half/{name}"), exported(f"final/{name}"))
    assert stored_files() == before, "the data was prepared again"


@for_cases(lambda name, case: name in ("retromae", "instruct_packed_lora", "user_recipe"))
def test_a_new_run_draws_the_same_new_weights(release, name, case):
    """These cases add a decoder, an adapter or a head to the saved model."""
    half_way, _ = recording_of(release)["steps"]
    pins.train(case, "again", half_way)
    assert_same_weights(pins.checkpoint_of("again")["state_dict"], pins.checkpoint_of(f"half/{name}")["state_dict"])


@for_cases(is_trained)
def test_a_saved_config_exports_its_checkpoint(name, case):
    checkpoint = f"half/{name}/checkpoints/last.ckpt"
    pins.run_command("ldata.export", f"init_from={checkpoint}", "output_dir=again")
    assert_same_weights(exported("again"), exported(f"half/{name}"))


@pytest.mark.parametrize("release", RELEASES)
def test_every_public_name_and_parameter_remains(release):
    pinned = pins.read_surface(pins.RELEASES / f"{release}.txt", "ldata.")
    assert pinned
    assert missing_from(pins.public_names(), pinned) == []


@pytest.mark.parametrize("release", RELEASES)
def test_every_config_file_and_key_remains(release):
    pinned = pins.read_surface(pins.RELEASES / f"{release}.txt", "configs/")
    assert pinned
    assert missing_from(pins.config_keys(), pinned) == []


@pytest.mark.parametrize("release", RELEASES)
def test_every_target_that_a_saved_config_may_name_remains(release):
    pinned = pins.read_surface(pins.RELEASES / f"{release}.txt", "_target_ ")
    assert pinned
    for label in pinned:
        assert callable(hydra.utils.get_object(label.removeprefix("_target_ ")))
