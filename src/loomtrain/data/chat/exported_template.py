"""Gives a fine-tuned model's tokenizer a chat template that writes the prompts of its training."""

from pathlib import Path
from typing import Any

from loomtrain.data.chat.plain_template import PlainTemplate
from loomtrain.data.chat.summary import PromptForm
from loomtrain.data.tokenizer import (
    NAMED_TEMPLATES,
    SETTINGS,
    TEMPLATE,
    Tokenizer,
    load_tokenizer,
    replace_templates,
    update_settings,
)
from loomtrain.utils.hub import read_json

_FORMAT = 1  # raise it when the same settings would give other files
_TRAINED_ON_PROMPTS = "loomtrain_trained_on_prompts"  # a key in tokenizer_config.json


def with_trained_template(
    tokenizer: Tokenizer, form: PromptForm, always_add_bos: bool, variables: dict[str, Any]
) -> Tokenizer:
    """Return a copy to export with a model that was trained in `form`.

    `variables` are data.chat_template_kwargs.
    """

    def edit(folder: Path) -> None:
        _write_template(folder, tokenizer, form, always_add_bos, variables)

    return tokenizer.edited(["trained", _FORMAT, form, always_add_bos, variables], edit)


def add_trained_template(
    folder: Path, form: PromptForm, always_add_bos: bool, variables: dict[str, Any]
) -> None:
    """Give a model that has just been exported the template of `form`, in place of its base's."""
    tokenizer = load_tokenizer(folder)
    if tokenizer:
        _write_template(folder, tokenizer, form, always_add_bos, variables)


def was_trained_on_prompts(tokenizer: Tokenizer) -> bool | None:
    """Return False for a model fine-tuned on whole texts, and None if its files do not say."""
    return read_json(tokenizer.folder / SETTINGS).get(_TRAINED_ON_PROMPTS)


def _write_template(
    folder: Path,
    tokenizer: Tokenizer,
    form: PromptForm,
    always_add_bos: bool,
    variables: dict[str, Any],
) -> None:
    if form is PromptForm.MESSAGES:
        for path in [*folder.glob(TEMPLATE), *folder.glob(f"{NAMED_TEMPLATES}/*.jinja")]:
            source = path.read_text(encoding="utf-8")
            path.write_text(_with_defaults(source, variables), encoding="utf-8")
    elif form is not PromptForm.NONE:
        headings = form is PromptForm.INSTRUCTION
        template = PlainTemplate.for_training(tokenizer, headings, always_add_bos)
        replace_templates(folder, template.source(tokenizer))
    update_settings(folder, {_TRAINED_ON_PROMPTS: form is not PromptForm.NONE})


def _with_defaults(source: str, variables: dict[str, Any]) -> str:
    """Return the template with these values for the variables that its caller does not pass."""
    defaults = ""
    for name, value in variables.items():
        if name.isidentifier() and name in source:
            # `transformers` passes none for tools and documents that are not given.
            defaults += f"{{%- if {name} is not defined or {name} is none %}}"
            # Jinja reads Python's literals.
            defaults += f"{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
    return defaults + source.removeprefix(defaults)  # an earlier run may have added the same
