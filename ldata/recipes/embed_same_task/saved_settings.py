"""Reads what a sentence-transformers model, or an export, has saved about how it embeds a text."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ldata import Pretrained
from ldata.common import check_format, warn
from ldata.modeling import EXPORT_FORMAT, read_modules
from ldata.recipes.embed_same_task.collator import SAVED_LENGTHS
from ldata.recipes.embed_same_task.similarities import SIMILARITIES, EmbeddingOutput

RECIPE = "embed_same_task"
_NO_LIMIT = 10**9  # a tokenizer without a limit saves a number far above this
# The library has called the transformer's config after these families, and still looks for each name.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_NOT_REPRODUCED = ("processing_kwargs", "query_expansion", "config_args", "config_kwargs", "model_args", "model_kwargs")
_OF_HUB_MODELS: dict[str, "SavedSettings"] = {}


@dataclass(frozen=True)
class SavedSettings:
    """The settings that came with a model. The default is that of a plain transformer, which has none.

    Attributes:
        name: Where they were read.
        template: Fields of `Template`.
        lengths: Options of the collator.
        tokenizer_arguments: Further arguments for loading its tokenizer.
        output: How its embeddings are finished and compared.
        prompts: All its prompts by name, of which the template uses at most three.
        default_prompt_name: The one of them that `SentenceTransformer.encode` uses.
    """

    name: str = field(default="", compare=False)
    template: Mapping[str, Any] = field(default_factory=dict)
    lengths: Mapping[str, int] = field(default_factory=dict)
    tokenizer_arguments: Mapping[str, Any] = field(default_factory=dict)
    output: EmbeddingOutput | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None

    @staticmethod
    def read(model: Pretrained) -> "SavedSettings":
        """Returns the settings in a model's folder. An adapter without any has those of its base."""
        if not model.name:
            return SavedSettings()
        if Path(model.name).exists():
            return SavedSettings._read(model)
        # Each file of a Hub model takes a request, and a program may make many data modules.
        key = repr(model)
        if key not in _OF_HUB_MODELS:
            _OF_HUB_MODELS[key] = SavedSettings._read(model)
        return _OF_HUB_MODELS[key]

    @staticmethod
    def _read(model: Pretrained) -> "SavedSettings":
        source, modules = read_modules(model.base())
        if not modules:
            return SavedSettings()
        config = source.read_json("config_sentence_transformers.json") or {}
        similarity = config.get("similarity_fn_name")
        base = SavedSettings(
            name=source.name,
            output=EmbeddingOutput(
                similarity=similarity if similarity in SIMILARITIES else "cosine",
                unit_length="Normalize" in dict(modules),
                truncate_dim=config.get("truncate_dim"),
            ),
            prompts={name: text or "" for name, text in (config.get("prompts") or {}).items()},
            default_prompt_name=config.get("default_prompt_name"),
        )
        exported = source.read_json("ldata.json") or {}
        if exported.get("recipe") == RECIPE:
            check_format(f"ldata.json of {source} has", exported["format"], EXPORT_FORMAT)
            lengths = {name: exported[name] for name in SAVED_LENGTHS if exported.get(name) is not None}
            # Its tasks' prompts belong to its template, and a new run has tasks of its own.
            of_tasks = {f"task {task}" if f"task {task}" in base.prompts else task for task in exported["prompts"]}
            prompts = {name: text for name, text in base.prompts.items() if name not in of_tasks}
            return replace(base, template=exported["template"], lengths=lengths, prompts=prompts)
        pooling = source.read_json(f"{dict(modules)['Pooling']}/config.json") or {}
        return _with_transformer_settings(base, source, include_prompt=pooling.get("include_prompt", True))


def _with_transformer_settings(base: SavedSettings, source: Pretrained, *, include_prompt: bool) -> SavedSettings:
    """Adds the template, the lengths and the tokenizer's arguments of a model that ldata has not written."""
    configs = (source.read_json(f"sentence_{family}_config.json") for family in _FAMILIES)
    config: dict[str, Any] = next(filter(None, configs), {})
    _warn_of_what_is_not_reproduced(base, config)
    arguments = dict(config.get("tokenizer_args") or config.get("processor_kwargs") or {})
    arguments.pop("trust_remote_code", None)  # which only the user may give
    tokenizer_config = (source.read_json("tokenizer_config.json") or {}) | arguments

    template: dict[str, Any] = {
        "include_prompt": include_prompt,
        "do_lower_case": bool(config.get("do_lower_case")),
        "truncation_side": tokenizer_config.get("truncation_side", "right"),
        "appends_end_token": False,
    }
    # These are the prompts of `encode_query`, `encode_document` and `encode`.
    names = {"query": "query", "passage": "document", "symmetric": base.default_prompt_name}
    prefixes = {role: base.prompts.get(name or "", "") for role, name in names.items()}
    if any(prefixes.values()) or not include_prompt:
        template |= {
            "prefixes": prefixes,
            "query_instruction_for_retrieval": prefixes["query"],
            "query_instruction_format": "{}{}",
            "icl_suffix_str": "",
            "passage_instruction_for_retrieval": prefixes["passage"] or None,
        }

    longest = arguments.get("model_max_length") or config.get("max_seq_length") or _limit_of(source, tokenizer_config)
    limits = {
        "query_max_len": config.get("query_length") or longest,
        "passage_max_len": config.get("document_length") or longest,
    }
    lengths = {name: length for name, length in limits.items() if length}
    return replace(base, template=template, lengths=lengths, tokenizer_arguments=arguments)


def _limit_of(source: Pretrained, tokenizer_config: Mapping[str, Any]) -> int | None:
    """Returns the lower of the tokenizer's limit and the model's positions, or None if neither has one."""
    model_config = source.base().read_json("config.json") or {}
    limits = [tokenizer_config.get("model_max_length")]
    limits += [model_config.get(name) for name in ("max_position_embeddings", "n_positions")]
    return min((int(limit) for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)


def _warn_of_what_is_not_reproduced(base: SavedSettings, config: Mapping[str, Any]) -> None:
    for key in _NOT_REPRODUCED:
        if config.get(key):
            warn(
                f"{base.name} is saved with {key}={config[key]}, which ldata does not apply, so its embeddings may "
                "differ here. Give a model's arguments as model.from_pretrained.NAME=VALUE."
            )
    if "message" in config.get("modality_config", {}):
        warn(
            f"{base.name} puts its texts into a chat template, which ldata does not apply. To get its embeddings, "
            "spell that out in data.query_instruction_format and data.passage_instruction_format."
        )
    unused = [name for name in ("passage", "corpus") if base.prompts.get(name)]
    if unused and not base.prompts.get("document"):
        warn(
            f"{base.name} has a prompt named {unused[0]!r}, which `encode_document` does not use, and nor does ldata. "
            f"To use it, set 'data.passage_prefix=\"{base.prompts[unused[0]]}\"'."
        )
