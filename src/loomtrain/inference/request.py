"""What `predict` is asked: which model, how to read the rows for it, and where to run it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loomtrain.config import Config
from loomtrain.config.interpolation import literal
from loomtrain.config.overrides import parse_request
from loomtrain.data import Row, Source
from loomtrain.data.diagnostics import Diagnostics
from loomtrain.errors import UserError
from loomtrain.inference.given_rows import rows_of
from loomtrain.inference.source import source_to_predict
from loomtrain.inference.weights import find_weights
from loomtrain.interop.hf.input_settings import INPUT_KEYS
from loomtrain.resolve.load import load_request
from loomtrain.run.stored import prompt_form_missing_from
from loomtrain.specs.tasks import ALIGNMENT_TASKS, CAUSAL_LM, MASKED_LM
from loomtrain.utils.hub import ModelSource

logger = logging.getLogger(__name__)

# The keys and sections that an override may usefully set.
_OBEYED = (
    *INPUT_KEYS,
    "data.tokenizer.truncation_side",
    "data.chat_template",
    "data.seq_length",
    "data.micro_batch_size",
    "data.dev_choose_samples",
    "trainer.accelerator",
    "trainer.devices",
    "parallel",
    "distributed_strategy",
    "precision",
    "seed",
)
BATCH_SIZE = 16
PROMPT_FORMS = "text", "instruction", "messages"


@dataclass(frozen=True)
class Options:
    """How a model generates text."""

    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 takes the likeliest token
    prompt_form: str | None = None  # how a plain text is asked


@dataclass(frozen=True)
class Request:
    model: ModelSource
    config: Config
    data: Source | list[Row]
    options: Options
    has_own_task: bool  # whether a task of the user's own is known to have trained the model

    def rows(self, diagnostics: Diagnostics | None = None) -> Iterator[Row]:
        return self.data.rows(diagnostics) if isinstance(self.data, Source) else iter(self.data)


def make_request(
    source: str,
    data: str | Sequence[Any],
    overrides: Sequence[str],
    options: Options,
    scratch: Path,
) -> Request:
    """Check what the user has given, and find the model and the rows."""
    if options.max_new_tokens < 1 or not options.temperature >= 0:  # which also refuses NaN
        raise UserError("--max-new-tokens must be at least 1, and --temperature at least 0.")
    if options.prompt_form not in (None, *PROMPT_FORMS):
        raise UserError(
            f"--prompt-form {options.prompt_form} is not known. Use {', '.join(PROMPT_FORMS)}."
        )

    weights = find_weights(source, scratch)
    config = _config_for(weights.trained, overrides)
    logger.info(f"Predicting with {weights.name}.")
    rows = source_to_predict(config, data) if isinstance(data, str) else rows_of(data, config.data)

    if not options.prompt_form:
        options = replace(options, prompt_form=prompt_form_missing_from(source))
    has_own_task = weights.trained is not None and isinstance(weights.trained["task"], dict)
    return Request(weights.model, config, rows, options, has_own_task)


def _config_for(trained: dict[str, Any] | None, overrides: Sequence[str]) -> Config:
    inherited = _inherited_from(trained) if trained else {}
    data = literal(inherited) | {"micro_batch_size": BATCH_SIZE}
    request = parse_request({"data": data}, overrides)
    config = load_request(request, check=lambda config: ())

    idle_keys = [override.key for override in request.overrides if not _is_obeyed(override.key)]
    if idle_keys:
        logger.info(f"These keys have no effect on predictions: {', '.join(idle_keys)}.")
    return config


def _inherited_from(trained: dict[str, Any]) -> dict[str, Any]:
    """Return the settings under `data` by which the model's run encoded its rows.

    No others are taken. A stranger's may name code, and the run's own data may be gone.
    """
    inherited = {key.removeprefix("data."): trained[key] for key in INPUT_KEYS}
    if trained["task"] not in (CAUSAL_LM.name, MASKED_LM.name):  # whose blocks are no limit
        length = trained["data.seq_length"] or trained["model.encoder_seq_length"]
        inherited["seq_length"] = length
    if not any(trained.get(f"model_alignment_strategy.{name}") for name in ALIGNMENT_TASKS):
        del inherited["always_add_bos"]  # which only fine-tuning obeys
    return inherited


def _is_obeyed(key: str) -> bool:
    return any(key == obeyed or key.startswith(f"{obeyed}.") for obeyed in _OBEYED)
