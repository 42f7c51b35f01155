"""The transformers `Trainer`, and what the trainers that derive from it share."""

import time
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from peers.clocks import EpochClock
from peers.job import CLIP, LEARNING_RATE, WARMUP, Figures, Job
from peers.sides.hf_rows import load, tokenized_instructions, tokenized_texts

_GPU_LOADER_WORKERS = 4


def masked_lm(job: Job, sparse_prediction: bool = False, compile: bool = False, **options: Any) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    changes = {"sparse_prediction": True} if sparse_prediction else {}
    model = ready(job, AutoModelForMaskedLM.from_pretrained(job.model, **changes), compile)
    start = time.perf_counter()
    rows = tokenized_texts(job, tokenizer, return_special_tokens_mask=True)
    seconds = time.perf_counter() - start
    collator = DataCollatorForLanguageModeling(tokenizer)
    if job.check:
        rows, collator = _with_ldatas_masks(job, rows), DataCollatorForTokenClassification(tokenizer)
    settings = TrainingArguments(**arguments(job, **options))
    is_bert = model.config.model_type == "bert"
    loss = _loss_over_the_step if is_bert and settings.gradient_accumulation_steps > 1 else None
    return fit(job, Trainer(model, settings, collator, rows, compute_loss_func=loss)) | {"prepare": seconds}


def instruct(job: Job, **options: Any) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = causal_model(job)
    start = time.perf_counter()
    rows = tokenized_instructions(job, tokenizer)
    seconds = time.perf_counter() - start
    settings = TrainingArguments(**arguments(job, **options))
    return fit(job, Trainer(model, settings, DataCollatorForSeq2Seq(tokenizer), rows)) | {"prepare": seconds}


def causal_model(job: Job, compile: bool = False) -> PreTrainedModel:
    dtype = torch.bfloat16 if job.lora_rank and job.bf16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, device_map=job.device)
    if job.lora_rank:
        from peft import LoraConfig, get_peft_model

        adapter = LoraConfig(task_type="CAUSAL_LM", r=job.lora_rank, lora_alpha=16, target_modules="all-linear")
        model = get_peft_model(model, adapter)
    return ready(job, model, compile)


def ready(job: Job, model: Any, compile: bool) -> Any:
    """Turns dropout off for a check. `compile` compiles each layer for any shape, as ldata's option does."""
    for module in model.modules():
        if job.check and isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if compile and isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=True)
    return model


def arguments(job: Job, micro_batch: int | None = None, **options: Any) -> dict[str, Any]:
    """What makes the run the same as ldata's: rows a step, optimiser and precision, with no logs or checkpoints."""
    micro_batch = min(micro_batch or job.batch_size, job.batch_size)
    workers = _GPU_LOADER_WORKERS if job.device == "cuda" and not job.check else 0
    return {
        "output_dir": str(job.scratch / "run"),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": job.batch_size // micro_batch,
        "num_train_epochs": 1 if job.check else 2,
        "learning_rate": LEARNING_RATE,
        "warmup_steps": WARMUP,
        "max_grad_norm": CLIP,
        "use_cpu": job.device == "cpu",
        "bf16": job.bf16,
        "dataloader_num_workers": workers,
        "dataloader_persistent_workers": workers > 0,
        "logging_nan_inf_filter": False,  # which would wait for the device in each step
        "logging_strategy": "steps" if job.check else "no",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | options


def fit(job: Job, trainer: Trainer) -> Figures:
    if job.check:
        trainer.train()
        step = trainer.state.log_history[0]
        return {"loss": step["loss"], "gradient_norm": step["grad_norm"]}
    if job.device == "cuda":
        torch.set_float32_matmul_precision("high")
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would make a plan for each new length
    trainer.add_callback(timer := _Timer(job))
    trainer.train()
    return timer.clock.figures()


def _loss_over_the_step(outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor) -> torch.Tensor:
    """BERT's own loss is a mean over the micro-batch, and the `Trainer` would add those means up."""
    summed = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return summed / num_items_in_batch


def _with_ldatas_masks(job: Job, rows: Dataset) -> Dataset:
    masked = load(job, job.shared / "masked.jsonl")
    pairs = [zip(row["input_ids"], row["labels"], strict=True) for row in masked]
    restored = [[token if label < 0 else label for token, label in row] for row in pairs]
    if sorted(restored) != sorted(rows["input_ids"]):
        raise RuntimeError("ldata's rows do not have the tokens that the tokenizer gives.")
    return masked


class _Timer(TrainerCallback):
    def __init__(self, job: Job) -> None:
        self.clock = EpochClock(job)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.clock.start_epoch()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.clock.end_step()
        control.should_epoch_stop = self.clock.should_end_epoch

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.clock.end_epoch()
