"""Checks, for each language model family in transformers, that ldata trains the model as its own library would.

A tiny model of each family goes through ldata's objective, with rows of different lengths in several micro-batches.
The loss and gradient must be those of a second copy that gets the whole batch with `labels`. After a step of training,
the export must give the trained logits, and generation must be what the model computes token by token. A refusal before
step 0 is fine. The exit status is 1 if any family differs, crashes or hangs.

    HF_HUB_OFFLINE=1 python scripts/family_census.py [--results FILE] [FAMILY | KIND | KIND/FAMILY ...]

Each family runs in a process of its own. With `--results`, verdicts are kept in that file, and a later run does only
the families that are missing from it or are named.
"""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from pytorch_lightning import Trainer
from safetensors.torch import load_file
from tiny_families import LOADERS, MAPPINGS, byte_tokenizer, write_tiny_model
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

import ldata
from ldata.modeling.decoder_inputs import decoder_inputs
from ldata.modeling.model_configs import language_model_loader

SECONDS, BYTES = 90, 8 << 30  # for each family
MICRO_BATCH_TOKENS = 64
TOLERANCE = 1e-4  # of the loss, and of the norm of the gradient or the logits
TEXTS = [
    ("Name a river.", "The Nile is one."),
    ("2+2?", "4"),
    ("What melts ice on roads?", "Salt"),
    ("Hi", "Good day to you."),
    ("Say no", "No!"),
]
EQUAL, EQUAL_ALONE = "equal", "equal to its rows alone"
FAULTS = ("DIFFERENT", "CRASH")


class DifferenceError(Exception):
    """ldata has computed something else than the model does."""


def verdicts(kind: str, family: str, folder: Path, **settings: Any) -> dict[str, str]:
    """Returns a verdict for padded rows, and for a causal model that is not refused one for packed rows too."""
    try:
        write_tiny_model(kind, family, folder / "base", **settings)
    except Exception as error:
        return {"padded": f"not built: {_describe(error)}"}
    found = {"padded": _verdict(lambda: check(kind, folder, packed=False))}
    is_causal = kind != "masked" and not transformers.AutoConfig.from_pretrained(folder / "base").is_encoder_decoder
    if is_causal and not found["padded"].startswith("refused"):
        found["packed"] = _verdict(lambda: check(kind, folder, packed=True))
    return found


def check(kind: str, folder: Path, *, packed: bool) -> str:
    """Returns how the model in `folder / "base"` equals its own library's, or raises."""
    config = transformers.AutoConfig.from_pretrained(folder / "base")
    loader = LOADERS[kind] if kind == "masked" else language_model_loader(config)
    own = loader.from_pretrained(folder / "base").eval()
    is_seq2seq = bool(own.config.is_encoder_decoder)
    padded = _data(kind == "masked", is_seq2seq, False).batch_at(0)
    data = _data(kind == "masked", is_seq2seq, packed)
    objective_class: Any = ldata.MaskedLMObjective if kind == "masked" else ldata.InstructObjective
    objective = objective_class(folder / "base", data, dropout=0, micro_batch_tokens=MICRO_BATCH_TOKENS, lr=0.01)

    try:
        ours = _loss_and_gradient(objective.model, (term for term, _ in objective.loss_terms(data.batch_at(0))))
        verdict = _compare_losses(ours, own, padded, is_causal=kind != "masked" and not is_seq2seq)
        if objective.token_model().auxiliary_loss:
            verdict += ", with an auxiliary loss"
        if not packed:
            verdict += _check_export(objective, data, loader, folder / "export", padded)
            if kind != "masked":
                _check_generation(objective, padded)
    except ldata.UserError as error:
        raise RuntimeError(f"It was refused only once it ran. {error}") from error
    return verdict


@cache
def _data(is_masked: bool, is_seq2seq: bool, packed: bool) -> Any:
    options: Any = {"split": ldata.NoSplit(), "sampler": ldata.SequentialSampler(), "max_length": 48, "num_workers": 0}
    if is_masked:
        data: Any = ldata.BertCorpusDataModule(
            [{"text": " ".join(pair)} for pair in TEXTS], byte_tokenizer(), **options
        )
    else:
        rows = [{"prompt": prompt, "completion": answer} for prompt, answer in TEXTS]
        collator = ldata.PackedCollator() if packed else ldata.PaddedCollator()
        data = ldata.InstructDataModule(
            rows, byte_tokenizer(), collator=collator, encoder_decoder=is_seq2seq, max_new_tokens=3, **options
        )
    data.batch_at(0)
    return data


def _compare_losses(ours: tuple[float, Tensor], own: Any, batch: dict[str, Tensor], *, is_causal: bool) -> str:
    """Compares with the model on the padded batch, or else, as padding may change its result, on each row alone."""
    batch = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    aligned = pad(batch["labels"][:, 1:], (0, 1), value=-100) if is_causal else batch["labels"]
    try:
        _own_output(own, batch)
    except ValueError:
        logits = _own_output(own, {name: batch[name] for name in ("input_ids", "attention_mask")}).logits
        plain = cross_entropy(logits[:, : aligned.shape[1]].transpose(1, 2), aligned)
        if max(_errors(ours, _loss_and_gradient(own, [plain]))) < TOLERANCE:
            return "equal to the cross-entropy, as its own loss fails on such rows"
        raise
    shifts = is_causal and _shifts_labels(own, batch["input_ids"][:1, :8])
    if not shifts:
        batch["labels"] = aligned
    whole = _loss_and_gradient(own, [_own_output(own, batch).loss])
    if max(_errors(ours, whole)) < TOLERANCE:
        return EQUAL
    alone = _loss_and_gradient(own, [_loss_of_rows_alone(own, batch, shifts)])
    if max(_errors(ours, alone)) < TOLERANCE:
        return EQUAL_ALONE
    raise DifferenceError(
        "loss by {:.1e} and gradient by {:.1e}".format(*min(_errors(ours, whole), _errors(ours, alone)))
    )


def _shifts_labels(own: Any, ids: Tensor) -> bool:
    other_first = torch.cat([ids[:, :1] + 1, ids[:, 1:]], dim=1)
    first, second = (own(input_ids=ids, labels=labels, use_cache=False).loss for labels in (ids, other_first))
    return bool(first == second)


def _own_output(own: Any, batch: dict[str, Tensor]) -> Any:
    inputs: dict[str, Any] = {name: values.clone() for name, values in batch.items()}
    if own.can_generate():
        inputs["use_cache"] = False
    if own.config.is_encoder_decoder and "labels" in batch:
        if hasattr(own, "prepare_decoder_input_ids_from_labels"):  # as transformers' collator does
            inputs["decoder_input_ids"] = own.prepare_decoder_input_ids_from_labels(batch["labels"].clone())
        if getattr(own.config, "output_router_logits", False):
            inputs["decoder_attention_mask"] = (batch["labels"] >= 0).long()
    return own(**inputs)


def _loss_of_rows_alone(own: Any, batch: dict[str, Tensor], shifts: bool) -> Tensor:
    """Returns the mean of the rows' own losses, with each of their terms weighted by what it is a mean over."""
    is_token, is_label = batch["attention_mask"] > 0, batch["labels"] >= 0
    label_shares = is_label.sum(dim=1) / is_label.sum()
    token_shares = is_token.sum(dim=1) / is_token.sum()
    total = torch.zeros(())
    for row in label_shares.nonzero()[:, 0]:
        labels = batch["labels"][row, (is_label if own.config.is_encoder_decoder else is_token)[row]]
        ids = batch["input_ids"][row, is_token[row]][None]
        output = _own_output(own, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels[None]})
        loss = output.loss
        if getattr(output, "decoder_z_loss", None) is not None:
            loss = cross_entropy(output.logits[0], labels)
            z_loss = output.encoder_z_loss * token_shares[row] + output.decoder_z_loss * label_shares[row]
            total = total + own.router_z_loss_coef * z_loss
            total = total + own.router_aux_loss_coef * (output.encoder_aux_loss + output.decoder_aux_loss) / len(
                is_token
            )
        elif shifts and getattr(own, "z_loss_coefficient", 0):
            loss = cross_entropy(output.logits[0, :-1], labels[1:])
            total = total + (output.loss - loss) * token_shares[row]
        total = total + loss * label_shares[row]
    return total


def _loss_and_gradient(model: Any, terms: Iterable[Tensor]) -> tuple[float, Tensor]:
    model.zero_grad()
    loss = 0.0
    for term in terms:
        term.backward()
        loss += term.item()
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    return loss, torch.cat([gradient.flatten() for gradient in gradients])


def _errors(ours: tuple[float, Tensor], own: tuple[float, Tensor]) -> tuple[float, float]:
    return _error(torch.tensor(ours[0]), torch.tensor(own[0])), _error(ours[1], own[1])


def _error(ours: Tensor, own: Tensor) -> float:
    return float(((ours - own).norm() / own.norm()).nan_to_num(torch.inf))


def _check_export(objective: Any, data: Any, loader: Any, folder: Path, batch: dict[str, Tensor]) -> str:
    """Trains and exports the model. Returns what there is to add to the verdict."""
    quiet: Any = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    Trainer(accelerator="cpu", max_steps=2, **quiet).fit(objective, data)
    objective.export(folder)
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    if objective.model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = batch["input_ids"]
    exported = loader.from_pretrained(folder)

    @torch.no_grad()
    def error() -> float:
        return _error(*(_own_output(model.eval(), inputs).logits for model in (exported, objective.model)))

    if error() < TOLERANCE:
        return ""
    exported.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    if error() < TOLERANCE:
        return ", but transformers changes the saved weights as it loads them"
    raise DifferenceError(f"the export's logits by {error():.1e}")


@torch.no_grad()
def _check_generation(objective: Any, batch: dict[str, Tensor]) -> None:
    """Compares what two prompts of different lengths generate with plain passes over each, token by token."""
    model = objective.token_model()
    is_seq2seq = objective.model.config.is_encoder_decoder
    prompts = [batch["input_ids"][0, :9], batch["input_ids"][2, :14]]
    side = "right" if is_seq2seq else "left"
    ids = torch.nn.utils.rnn.pad_sequence(prompts, True, model.tokenizer.pad_id, side)
    generated = model.generate(ids, (ids != model.tokenizer.pad_id).long(), 3, [])
    before, after = (torch.tensor(ids).long() for ids in model.tokenizer.target_frame)
    for prompt, tokens, logprobs in zip(prompts, generated.tokens, generated.logprobs, strict=True):
        inputs = {"input_ids": torch.cat([prompt, tokens])[None]}
        key, start = "input_ids", len(prompt)
        if is_seq2seq:
            labels = torch.cat([before, tokens, after])[None]
            inputs = {"input_ids": prompt[None], "decoder_input_ids": decoder_inputs(objective.model, labels)}
            key, start = "decoder_input_ids", len(before) + 1
        expected = []
        for index, token in enumerate(tokens):
            logits = _own_output(objective.model, inputs | {key: inputs[key][:, : start + index]}).logits
            expected.append(logits[0, -1].log_softmax(dim=0)[token])
        if (error := _error(logprobs, torch.stack(expected))) >= TOLERANCE:
            raise DifferenceError(f"generation by {error:.1e}")


def _verdict(check: Callable[[], str]) -> str:
    try:
        return check()
    except ldata.UserError as error:
        return f"refused: {error}"
    except DifferenceError as error:
        return f"DIFFERENT: {error}"
    except Exception as error:
        return f"CRASH: {_describe(error)}"


def _describe(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    step = next((frame.name for frame in reversed(frames) if frame.filename == __file__), "")
    place = f"{step}, {Path(frames[-1].filename).name}:{frames[-1].lineno}"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]} ({place})"


def _in_own_process(kind: str, family: str) -> dict[str, str]:
    forks = multiprocessing.get_context("fork")
    receiver, sender = forks.Pipe(duplex=False)

    def run(folder: str) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
        sender.send(verdicts(kind, family, Path(folder)))

    with tempfile.TemporaryDirectory() as folder:
        process = forks.Process(target=run, args=(folder,))
        process.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(SECONDS) else {"padded": f"CRASH: no result in {SECONDS} s"}
        except EOFError:
            return {"padded": "CRASH: its process died"}
        finally:
            process.kill()
            process.join()


def _all_families() -> list[str]:
    """Returns each KIND/FAMILY. A model that transformers lists under several kinds is taken once."""
    names = [f"causal/{family}" for family in MAPPINGS["causal"]]
    names += [
        f"seq2seq/{family}" for family, model in MAPPINGS["seq2seq"].items() if MAPPINGS["causal"].get(family) != model
    ]
    names += [f"masked/{family}" for family in MAPPINGS["masked"] if family not in MAPPINGS["seq2seq"]]
    others = {*MAPPINGS["causal"], *MAPPINGS["seq2seq"]}
    return names + [f"multimodal/{family}" for family in MAPPINGS["multimodal"] if family not in others]


def _report(results: dict[str, dict[str, str]]) -> None:
    groups = defaultdict(list)
    for name, found in results.items():
        kind, family = name.split("/")
        for layout, verdict in found.items():
            groups[kind, layout, verdict.partition(":")[0]].append(family)
    for (kind, layout, verdict), families in sorted(groups.items()):
        print(f"{kind}, {layout}, {verdict} ({len(families)}): {', '.join(families)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--results", type=Path)
    arguments = parser.parse_args()
    families = _all_families()
    for name in arguments.names:
        if not any(name in (each, *each.split("/")) for each in families):
            parser.error(f"transformers has no language model family {name!r}.")
    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    if arguments.names:
        wanted = [name for name in families if {name, *name.split("/")} & {*arguments.names}]
    else:
        wanted = [name for name in families if name not in results]

    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # threads do not survive a fork
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["LDATA_CACHE"] = temporary
        for kind, family in (("causal", "llama"), ("seq2seq", "bart"), ("masked", "bert")):
            verdicts(kind, family, Path(temporary, family))  # so that the forks find the imports and the data ready
        gc.freeze()
        for name in wanted:
            results[name] = _in_own_process(*name.split("/"))
            print(name, "; packed: ".join(results[name].values()), flush=True)
            if arguments.results:
                arguments.results.write_text(json.dumps(results, indent=1))
    _report(results)
    return 1 if any(verdict.startswith(FAULTS) for found in results.values() for verdict in found.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
