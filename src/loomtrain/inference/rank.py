"""One rank's share of the rows. Each rank holds the whole model."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from loomtrain.config import Config
from loomtrain.data import Row
from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.token_cache import Tally
from loomtrain.data.tokenizer import load_tokenizer
from loomtrain.devices.base import Device
from loomtrain.devices.ranks.base import RankDevice
from loomtrain.errors import RunError, UserError, short_list
from loomtrain.inference.base import Predictor, token_types_of
from loomtrain.inference.generation import Generation
from loomtrain.inference.heads import Classes, ClassSets, Scores
from loomtrain.inference.positions import Masks, Tags
from loomtrain.inference.request import Request
from loomtrain.inference.results import Chunk
from loomtrain.resolve.device import trains_in_bf16
from loomtrain.tasks.inputs.base import for_labelled_texts
from loomtrain.tasks.reading.sources import with_data_settings
from loomtrain.utils.hub import ModelSource, model_file, read_json, whole_model
from loomtrain.utils.out_of_memory import is_out_of_memory, line_about_memory
from loomtrain.utils.rng import derive_seed

# A config.json may keep these from its training, where they would only make the model fail.
_NOT_FOR_PREDICTING = {"output_router_logits": False, "attn_implementation": None}
_GROUPED_ALIGNMENT = 16  # bytes
_MEMORY_ADVICE = (
    "Each rank holds the whole model. To use less memory, try data.micro_batch_size=1 or "
    "precision=mixed_precision. For a model that no GPU holds, set trainer.accelerator=cpu."
)


def predict_share(request: Request, node_device: Device, rank: int, ranks: int) -> Iterator[Chunk]:
    """Answer every `ranks`-th chunk.

    The chunks, and so the batches and the random draws, are the same for any number of ranks.
    """
    try:
        yield from _answer_chunks(request, node_device.setup(rank, ranks), rank, ranks)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = line_about_memory(error)
        raise RunError(f"Rank {rank} ran out of memory: {cause}\n{_MEMORY_ADVICE}") from error


def _answer_chunks(request: Request, device: RankDevice, rank: int, ranks: int) -> Iterator[Chunk]:
    device.expect_lengths(fixed=False)  # each batch has its own, and so has each generated token
    predictor = load_predictor(request, device)

    # All rows are checked first, since a bad one should not end hours of work.
    found_in_files = Diagnostics()
    for _, rows in _own_chunks(predictor, rank, ranks, found_in_files):
        predictor.read(rows, Tally())

    for number, rows in _own_chunks(predictor, rank, ranks):
        tally = Tally()
        if number == 0:
            tally.diagnostics.include(found_in_files)
        device.seed(derive_seed(request.config.seed, "predict", number))
        with torch.no_grad():
            answers = predictor.predict(rows, tally)
        yield Chunk(
            rows=[row.values for row in rows],
            answers=answers,
            columns=predictor.columns,
            classes=predictor.classes if "probabilities" in predictor.columns else (),
            diagnostics=tally.diagnostics,
            truncated=tally.truncated,
            longest=predictor.longest,
            notices=predictor.notices() if number == 0 else [],
        )


def _own_chunks(
    predictor: Predictor, rank: int, ranks: int, diagnostics: Diagnostics | None = None
) -> Iterator[tuple[int, list[Row]]]:
    """Read all rows, and yield this rank's chunks with their numbers."""
    rows = predictor.rows(diagnostics)
    chunk_size = predictor.batch_size * predictor.batches_in_chunk
    for number in count():
        chunk = list(islice(rows, chunk_size))
        if not chunk:
            return
        if number % ranks == rank:
            yield number, chunk


def load_predictor(request: Request, device: RankDevice) -> Predictor:
    source = request.model
    config_path = model_file(source, "config.json")
    assert config_path is not None  # the request has checked that
    hf_config = read_json(config_path)
    predictor_class = _predictor_class(source, hf_config)

    stored_dtype = hf_config.get("dtype") or hf_config.get("torch_dtype")
    dtype = _dtype(request.config, device, stored_dtype)
    if predictor_class is Scores and stored_dtype in ("float32", "float16"):
        dtype = "float32"  # bf16 has three digits, which targets far from 0 may all share
    turned_off = {key: value for key, value in _NOT_FOR_PREDICTING.items() if key in hf_config}
    auto_class = getattr(transformers, predictor_class.auto_class)
    folder = whole_model(source)
    try:
        model, report = auto_class.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, trust_remote_code=False, **turned_off
        )
    except Exception as error:  # of any library
        raise UserError(f"transformers cannot load {source}: {error}") from error
    if report["missing_keys"]:
        missing = short_list(sorted(report["missing_keys"]))
        raise UserError(f"{source} has no weights for {missing}. Train it, or copy it again.")
    if _has_unaligned_experts(model):
        model.set_experts_implementation("eager")

    tokenizer = load_tokenizer(source)
    if tokenizer:
        tokenizer = with_data_settings(tokenizer, request.config)
    if tokenizer and predictor_class not in (Generation, Masks):
        split_special = request.config.data.split_special_tokens
        tokenizer = for_labelled_texts(tokenizer, split_special, token_types_of(model))
    return predictor_class(request, model.to(device.torch_device).eval(), tokenizer)


def _has_unaligned_experts(model: torch.nn.Module) -> bool:
    """Tell whether a model's experts have a width that torch's grouped product refuses."""
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.ndim == 3:
            row_bytes = weight.shape[-1] * weight.element_size()
            if row_bytes % _GROUPED_ALIGNMENT:
                return True
    return False


def _dtype(config: Config, device: RankDevice, stored_dtype: str | None) -> str:
    if config.precision.type == "auto" and device.name != "cpu":
        if stored_dtype != "float16":
            return "auto"  # that of the model's files
        # Activations may overflow float16 though the weights fit it, as Gemma's do.
        return "bfloat16" if device.supports_bf16 else "float32"
    # A CPU takes bf16 only on request. An answer would depend on the other rows of its batch, and
    # most CPUs gain nothing from it.
    return "bfloat16" if trains_in_bf16(config, supports_bf16=False) else "float32"


def _predictor_class(source: ModelSource, hf_config: dict[str, Any]) -> type[Predictor]:
    class_names = set(hf_config.get("architectures") or [])

    def is_among(mapping: dict[str, Any]) -> bool:
        return any(name in class_names for name in mapping.values())

    if is_among(modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES):
        problem_type = hf_config.get("problem_type")
        if problem_type == "multi_label_classification":
            return ClassSets
        has_one_output = len(hf_config.get("id2label", ())) == 1
        return Scores if problem_type == "regression" or has_one_output else Classes
    if is_among(modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES):
        return Tags
    if is_among(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES):
        return Masks
    if is_among(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        return Generation
    raise UserError(
        f"{source} is a {short_list(sorted(class_names)) or 'model without a head'}. "
        "Name one that classifies texts or tokens, fills masks, or continues text."
    )
