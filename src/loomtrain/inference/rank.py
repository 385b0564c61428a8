"""One rank's share of the rows. Each rank holds the whole model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from loomtrain.config import Config
from loomtrain.data import Row
from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.tokenizer import load_tokenizer, with_chat_template
from loomtrain.devices.base import Device
from loomtrain.devices.ranks.base import RankDevice
from loomtrain.errors import UserError, short_list
from loomtrain.inference.base import Answer, Predictor
from loomtrain.inference.generation import Generation
from loomtrain.inference.heads import Classes, ClassSets, Scores
from loomtrain.inference.masks import Masks
from loomtrain.inference.request import Request
from loomtrain.inference.tags import Tags
from loomtrain.resolve.device import trains_in_bf16
from loomtrain.utils.hub import ModelSource, model_file, read_json, whole_model
from loomtrain.utils.rng import derive_seed


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows, which one rank has answered."""

    rows: list[dict[str, Any]]
    answers: list[Answer]
    remarks: Counter[str]  # see `Predictor.remarks`


def predict_share(request: Request, node_device: Device, rank: int, ranks: int) -> Iterator[Chunk]:
    """Answer every `ranks`-th chunk.

    The chunks, and so the batches and the random draws, are the same for any number of ranks.
    """
    device = node_device.setup(rank, ranks)
    predictor = _load(request, device)

    # All rows are checked first, since a bad one should not end hours of work.
    diagnostics = Diagnostics()
    for _, rows in _own_chunks(predictor, rank, ranks, diagnostics):
        for row in rows:
            predictor.read(row)

    for number, rows in _own_chunks(predictor, rank, ranks):
        predictor.remarks = _remarks_on_files(diagnostics) if number == 0 else Counter()
        device.seed(derive_seed(request.config.seed, "predict", number))
        with torch.no_grad():
            answers = predictor.predict(rows)
        yield Chunk([row.values for row in rows], answers, predictor.remarks)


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


def _remarks_on_files(diagnostics: Diagnostics) -> Counter[str]:
    remarks: Counter[str] = Counter()
    for found in diagnostics.findings.values():
        text = found.notice(source_name="").text.removesuffix(".")
        remarks[f"look wrong: {text}"] = found.rows
    return remarks


def _load(request: Request, device: RankDevice) -> Predictor:
    source = request.model
    config_path = model_file(source, "config.json")
    assert config_path is not None  # the request has checked that
    hf_config = read_json(config_path)
    predictor_class = _predictor_class(source, hf_config)

    dtype = _dtype(request.config, device)
    if predictor_class is Scores and hf_config.get("dtype") == "float32":
        dtype = "float32"  # bf16 has three digits, which targets far from 0 may all share
    auto_class = getattr(transformers, predictor_class.auto_class)
    folder = whole_model(source)
    try:
        model, report = auto_class.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # of any library
        raise UserError(f"transformers cannot load {source}: {error}") from error
    if report["missing_keys"]:
        missing = short_list(sorted(report["missing_keys"]))
        raise UserError(f"{source} has no weights for {missing}. Train it, or copy it again.")

    tokenizer = load_tokenizer(source)
    if tokenizer and request.config.data.chat_template:
        tokenizer = with_chat_template(tokenizer, request.config.data.chat_template)
    return predictor_class(request, model.to(device.torch_device).eval(), tokenizer)


def _dtype(config: Config, device: RankDevice) -> str:
    if config.precision.type == "auto" and device.name != "cpu":
        return "auto"  # that of the model's files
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
