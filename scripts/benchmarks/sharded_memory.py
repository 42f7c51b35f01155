"""The highest memory of any rank under FSDP and under DDP, from the start through a checkpoint to the export.

usage: python scripts/benchmarks/sharded_memory.py [--layers 21] [--ranks 4] [--ddp-ranks 4] [OVERRIDE ...]

It tunes all weights of a random Llama with AdamW, on CPU ranks and the bundled instructions. With 21 layers that has
403 million weights, and each DDP rank takes about 9 GB however many there are. A checkpoint is taken after the second
of three steps, so that one step runs while it is written. Memory is the highest resident size, on Linux.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WRITE_MODEL = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "tie_word_embeddings": True}
config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=int(sys.argv[2]), **sizes)
transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(sys.argv[3])
tokenizer.save_pretrained(sys.argv[3])
"""
SETTINGS = [
    *["+data=instruct", "trainer.accelerator=cpu", "trainer.max_steps=3", "data.sampler.batch_size=4"],
    *["callbacks.checkpoint.every_n_steps=2", "trainer.limit_val_batches=1", "trainer.limit_test_batches=0"],
    *["model.micro_batch_tokens=256", "logger=none", "trainer.enable_progress_bar=false"],
]


def train(settings: list[str], ranks: int, folder: Path) -> dict[str, float]:
    """Starts the ranks as torchrun does, but as its own children, whose memory the system then reports."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "memory"}
    shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "OMP_NUM_THREADS": 1}
    start = time.perf_counter()
    with tempfile.TemporaryDirectory(dir=folder) as output_dir, (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "ldata.train", *settings, f"output_dir={output_dir}"]
        processes = []
        for rank in range(ranks):
            own = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            processes.append(subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log))
        ends = [os.wait4(process.pid, 0) for process in processes]
    output = (folder / "log").read_text()
    if any(status for _, status, _ in ends):
        sys.exit(output)
    figures = {"peak_gb": round(max(usage.ru_maxrss for _, _, usage in ends) * 1024 / 1e9, 2)}
    if estimate := re.search(r"a step holds up to ([\d.]+)", output):
        figures["estimate_gb"] = float(estimate[1])
    return figures | {"seconds": round(time.perf_counter() - start)}


def previewed_gigabytes(settings: list[str], ranks: int) -> float:
    command = [sys.executable, "-m", "ldata.preview", *settings, f"trainer.devices={ranks}", "format=json"]
    preview = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return round(preview["memory"]["bytes"] / 1e9, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--layers", type=int, default=21)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--ddp-ranks", type=int, default=4, help="0 leaves DDP out")
    given = parser.parse_intermixed_args()
    peaks = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, "-c", WRITE_MODEL, TOKENIZER, str(given.layers), folder / "model"], check=True)
        settings = [*SETTINGS, f"model.name={folder}/model", f"data.cache_dir={folder}/cache", *given.overrides]
        for trainer, ranks in (("fsdp", given.ranks), ("ddp", given.ddp_ranks)):
            if ranks:
                own = [*settings, f"trainer={trainer}"]
                figures = {"preview_gb": previewed_gigabytes(own, ranks), **train(own, ranks, folder)}
                print(json.dumps({"trainer": trainer, "ranks": ranks, **figures}), flush=True)
                peaks[trainer] = figures["peak_gb"]
    if len(peaks) == 2:
        print(json.dumps({"fsdp over ddp": round(peaks["fsdp"] / peaks["ddp"], 3)}))


if __name__ == "__main__":
    main()
