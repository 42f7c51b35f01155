"""TRL's `SFTTrainer`."""

import time
from typing import Any

from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from peers.job import Figures, Job
from peers.sides.hf_rows import load
from peers.sides.hf_trainer import arguments, causal_model, fit


def instruct(job: Job, checkpointing: bool = True, compile: bool = False, **options: Any) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    model = causal_model(job, compile)
    if not checkpointing:  # transformers 5.23 has renamed the option
        is_renamed = "activation_checkpointing" in SFTConfig.__dataclass_fields__
        options["activation_checkpointing" if is_renamed else "gradient_checkpointing"] = False
    settings = SFTConfig(**arguments(job, **{"max_length": job.length} | options))
    start = time.perf_counter()
    trainer = SFTTrainer(model, settings, train_dataset=load(job), processing_class=tokenizer)  # which tokenises
    seconds = time.perf_counter() - start
    return fit(job, trainer) | {"prepare": seconds}
