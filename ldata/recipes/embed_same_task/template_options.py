"""Joins a user's options with a base model's settings into a `Template`, and says which came from where."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ldata import UserError
from ldata.common import check_flag, warn
from ldata.recipes.embed_same_task.template import PLAIN, WITH_MARKERS, WITHOUT_MARKERS, Template

AUTO = "auto"
_FLAGS = ("use_prompts", "use_special_tokens", "include_prompt", "do_lower_case")
_QUERY_WRAPPING = ("query_instruction_format", "icl_suffix_str")
# The options that a prefix stands for. The first of each side holds its text.
_INSTEAD_OF_PREFIX = {
    "query": ("query_instruction_for_retrieval", *_QUERY_WRAPPING),
    "passage": ("passage_instruction_for_retrieval", "passage_instruction_format"),
}


@dataclass(frozen=True)
class TemplateOptions:
    """Those of the data module's options that shape text and that the user has set, by name."""

    given: Mapping[str, Any]

    @staticmethod
    def checked(**options: Any) -> "TemplateOptions":
        """Returns the options that are set. Raises `UserError` if one is invalid, or if two contradict each other."""
        given = {}
        for name, value in options.items():
            if name in _FLAGS:
                if value != AUTO:
                    check_flag(f"data.{name}", value)
                    given[name] = value
            elif value is not None:
                given[name] = _checked_text(name, value)
        if given.get("passage_instruction_format") == PLAIN:  # the default
            del given["passage_instruction_format"]
        _check_combination(given)
        return TemplateOptions(given)

    def template(self, base: Mapping[str, Any]) -> Template:
        """Returns the template: the user's options, then the fields that the base model gives, then the defaults."""
        given = dict(self.given)
        fields = self._still_holding(base)
        prefixes = dict(fields.get("prefixes", {}))
        for side, (instruction, pattern, *_) in _INSTEAD_OF_PREFIX.items():
            if f"{side}_prefix" in given:
                prefixes[side] = given.pop(f"{side}_prefix")
                given |= {instruction: prefixes[side], pattern: PLAIN}
            elif side in prefixes and instruction in given:  # it takes the place of the base's prefix
                prefixes[side] = given[instruction]
        if "query_prefix" in self.given:
            given |= {"icl_suffix_str": "", "use_prompts": False}
        fields |= given | {"prefixes": prefixes}
        query_format, suffix = WITH_MARKERS if fields.get("use_special_tokens", True) else WITHOUT_MARKERS
        fields.setdefault("query_instruction_format", query_format)
        fields.setdefault("icl_suffix_str", suffix)
        template = Template(**fields)
        if not template.include_prompt and template.has_endings:
            raise UserError(
                "data.include_prompt=false leaves out what stands before a text, and the template also puts something "
                "after it. Use data.query_prefix and data.passage_prefix, or set data.include_prompt=true."
            )
        return template

    def _still_holding(self, base: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the base model's fields, without those that make no sense beside the user's options."""
        given = self.given
        dropped: set[str] = set()
        prefixes = dict(base.get("prefixes", {}))
        if "query" in prefixes:
            if "query_prefix" in given or any(name in given for name in _QUERY_WRAPPING):
                dropped.update(_INSTEAD_OF_PREFIX["query"], ["use_prompts"])
                del prefixes["query"]
            if "query" not in prefixes or "query_instruction_for_retrieval" in given:
                prefixes.pop("symmetric", None)
        elif given.get("use_special_tokens") is (not base.get("use_special_tokens", True)):
            dropped.update(_QUERY_WRAPPING)
        if "passage_instruction_format" in given:
            prefixes.pop("passage", None)
        return {name: value for name, value in base.items() if name not in dropped} | {"prefixes": prefixes}


def as_options(template: Template) -> dict[str, Any]:
    """Returns what sets a template apart from the default one, under the names of the data module's options."""
    default = TemplateOptions({"use_special_tokens": template.use_special_tokens}).template({})
    options = {name: value for name, value in vars(template).items() if value != getattr(default, name)}
    if not template.use_special_tokens:
        options["use_special_tokens"] = False
    for name in ("prefixes", "appends_end_token"):
        options.pop(name, None)
    for side, replaced in _INSTEAD_OF_PREFIX.items():
        if side in template.prefixes:
            options = {name: value for name, value in options.items() if name not in replaced}
            if template.prefixes[side]:
                options[f"{side}_prefix"] = template.prefixes[side]
    return options


def _checked_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise UserError(f"data.{name} is {text!r}. Make it a string, quoted as 'data.{name}=\"...\"'.")
    if name.endswith("_format") and text.count("{}") != 2:
        raise UserError(f"data.{name} is {text!r}. Give it two {{}}: the instruction, then the text.")
    return text.replace("\\n", "\n")  # a shell hands over a typed \n as two characters


def _check_combination(given: Mapping[str, Any]) -> None:
    for side, replaced in _INSTEAD_OF_PREFIX.items():
        for name in replaced:
            if f"{side}_prefix" in given and given.get(name) not in (None, "", PLAIN):
                raise UserError(f"data.{side}_prefix replaces the template, so data.{name} is not used. Remove one.")
    if "passage_instruction_format" in given and "passage_instruction_for_retrieval" not in given:
        raise UserError(
            "data.passage_instruction_format has no instruction to format. Set data.passage_instruction_for_retrieval."
        )
    if "query_instruction_format" not in given and given.get("query_instruction_for_retrieval", "").endswith(" "):
        warn(
            "data.query_instruction_for_retrieval ends in a space as a prefix does, but goes into a template with "
            "further text around it. For a plain prefix such as e5's, set data.query_prefix instead."
        )
