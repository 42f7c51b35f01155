"""The time for a batch and for a training step of each recipe, in this checkout and in an earlier release.

usage: python scripts/benchmarks/against_release.py DATA_FOLDER COMMIT

Each version runs in a process of its own, on one thread. They take turns at every step, so that a change in the
machine's speed hits both alike. The models are small, so that the work around them counts for as much as it can.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[2]
ROUNDS, BATCHES_IN_A_ROUND, STEPS, WARM_UP = 40, 8, 30, 3
ENCODER, DECODER_TOKENIZER = "google/bert_uncased_L-2_H-128_A-2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def wait_for_turn(result: float | None = None) -> None:
    """Reports the seconds of the last turn, and returns when the other version has had its own."""
    print(f"turn {result}", flush=True)
    sys.stdin.readline()


def run_version(recipe: str, objective_name: str, model: str, overrides: list[str]) -> None:
    """This runs under both versions, so it uses only what every release has."""
    import torch
    from pytorch_lightning import Callback, Trainer

    import ldata

    class TakingTurns(Callback):
        started: float | None = None

        def on_train_batch_start(self, *arguments: Any) -> None:
            wait_for_turn(self.started and time.process_time() - self.started)
            self.started = time.process_time()

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    settings = [*overrides, f"model.name={model}", "data/split=none"]
    data = ldata.from_config(recipe, [*settings, "data.sampler.batch_size=32"])
    steps = data.steps_per_epoch()
    wait_for_turn()
    for world_size in (1, 4):
        for turn in range(ROUNDS):
            started = time.process_time()
            for index in range(turn * BATCHES_IN_A_ROUND, (turn + 1) * BATCHES_IN_A_ROUND):
                data.batch_at(index % steps, epoch=index // steps, rank=0, world_size=world_size)
            wait_for_turn((time.process_time() - started) / BATCHES_IN_A_ROUND)

    data = ldata.from_config(recipe, [*settings, "data.sampler.batch_size=4"])
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(accelerator="cpu", max_steps=STEPS + 1, limit_val_batches=0, callbacks=[TakingTurns()], **quiet)
    trainer.fit(getattr(ldata, objective_name)(model, data), datamodule=data)


def compare(case: list[Any], release: Path, work: Path) -> dict[str, Any]:
    """Returns the release's median milliseconds, and the median ratio of this checkout's turns to the release's."""
    versions = []
    for name, source in (("release", release), ("checkout", CHECKOUT)):
        environment = os.environ | {"PYTHONPATH": str(source), "LDATA_CACHE": str(work / f"cache of {name}")}
        environment |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        command = [sys.executable, __file__, "--version", json.dumps(case)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": (work / f"{name}.log").open("w")}
        versions.append(subprocess.Popen(command, env=environment, text=True, **pipes))

    def end_of_turn(process: Any) -> str:
        for line in process.stdout:
            if line.startswith("turn "):
                return line.split()[1]
        sys.exit("\n".join(log.read_text()[-2000:] for log in work.glob("*.log")))

    def take_turn(process: Any) -> str:
        print(file=process.stdin, flush=True)
        return end_of_turn(process)

    for process in versions:
        end_of_turn(process)
    figures = {}
    for name, turns in (("batch", ROUNDS), ("share_of_4", ROUNDS), ("step", STEPS + 1)):
        pairs = [[take_turn(process) for process in versions] for _ in range(turns)][WARM_UP:]
        figures[f"{name}_ms"] = round(statistics.median(float(old) * 1000 for old, _ in pairs), 2)
        figures[f"{name}_ratio"] = round(statistics.median(float(new) / float(old) for old, new in pairs), 3)
    for process in versions:
        process.kill()
    return figures


def write_small_decoder(folder: Path) -> str:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER_TOKENIZER)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def main() -> None:
    from peers import inputs

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("commit", metavar="COMMIT")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        (release := work / "release").mkdir()
        archive = subprocess.check_output(["git", "archive", arguments.commit], cwd=CHECKOUT)
        subprocess.run(["tar", "-xC", release], input=archive, check=True)
        decoder = write_small_decoder(work / "decoder")
        qed = inputs.write(inputs.retrieval(arguments.data, 1355), work / "qed")
        dolly = inputs.write(inputs.instructions(arguments.data, 990), work / "dolly")
        c4, scitldr = arguments.data / inputs.C4, arguments.data / "summarize/scitldr/train.jsonl"
        for recipe, objective, model, path, *overrides in (
            ("embed_same_task", "EmbedObjective", ENCODER, qed),
            ("bert_corpus", "MaskedLMObjective", ENCODER, c4),
            ("retromae", "RetroMAEObjective", ENCODER, c4),
            ("summarize", "SummarizeObjective", decoder, scitldr),
            ("instruct", "InstructObjective", decoder, dolly),
            ("instruct", "InstructObjective", decoder, dolly, "data/collator=packed", "data.max_length=256"),
        ):
            case = [recipe, objective, model, [f'data.source.path="{path.resolve()}"', *overrides]]
            print(json.dumps({"recipe": " ".join([recipe, *overrides])} | compare(case, release, work)), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--version"]:
        run_version(*json.loads(sys.argv[2]))
    else:
        main()
