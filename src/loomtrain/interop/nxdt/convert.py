"""An NxDT checkpoint to a Hugging Face folder."""

from pathlib import Path

from torch import Tensor

from loomtrain import models
from loomtrain.errors import UserError
from loomtrain.interop.hf.write import SHARD_BYTES, model_writes
from loomtrain.interop.nxdt.joiner import Joiner, Writer
from loomtrain.interop.nxdt.reader import NxdtFiles
from loomtrain.models.param_spec import Part
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head


def convert(
    files: NxdtFiles,
    architecture: Architecture,
    folder: Path,
    written_by: str | None,
    dtype: str = "float32",
) -> Architecture:
    """Write the model into `folder`, and return the architecture that was written.

    `written_by` is the value of a `Writer`, if the user has named one.

    No weight is dropped. Where the copies of a key/value head differ, each becomes a head of its
    own, and a tied head that differs from the embedding is untied.
    """
    if any("lora_" in name for name in files.entries):
        raise UserError(
            f"{files.folder} holds a LoRA adapter, which is not imported. "
            "Save it with merge_lora: True, save_lora_base: True and merge_sharded_lora: False."
        )
    joiner = Joiner(files, architecture, Writer(written_by or Writer.TRAINING))
    if written_by is None:
        _refuse_if_ambiguous(joiner)
    if joiner.copy_order is None:
        kv_heads = architecture.kv_heads * joiner.copies
        architecture = architecture.replace(num_key_value_heads=kv_heads)
    if architecture.tied and joiner.has_own_head():
        architecture = architecture.replace(tie_word_embeddings=False)
    model = models.create(architecture, Head.LM)

    def read(name: str) -> Tensor:
        tensor = joiner.parameter(name)
        shape = model.get_parameter(name).shape
        if model.spec_of(name).part is Part.VOCABULARY:
            tensor = tensor[: architecture.vocab_size]  # Megatron pads the vocabulary
        if tensor.shape != shape:
            hf_name, *_ = architecture.hugging_face_names(name)
            raise UserError(
                f"{files.folder} has {hf_name} as {list(tensor.shape)}, "
                f"but the model needs {list(shape)}."
            )
        return tensor

    for write in model_writes(model, read, dtype, SHARD_BYTES):
        write(folder)
    return architecture


def _refuse_if_ambiguous(as_trained: Joiner) -> None:
    """Refuse a folder that would be another model had NxD's converter written it."""
    files = as_trained.files
    architecture = as_trained.architecture
    if files.has_training_state or not architecture.gated_mlp:  # the converter knows no GPT
        return
    as_converted = Joiner(files, architecture, Writer.CONVERTER_TRN2)
    names = ("blocks.0.query.weight", "blocks.0.key.weight")
    if all(as_trained.parameter(name).equal(as_converted.parameter(name)) for name in names):
        return
    raise UserError(
        f"The order of the attention heads in {files.folder} depends on what has written it, and "
        "its files do not tell. Say so with model.nxdt_written_by, or to export with "
        "--nxdt-written-by:\n"
        "  training         NxDT saved it during a run\n"
        "  converter_trn1   NxD's checkpoint converter made it, with --hw_backend trn1\n"
        "  converter_trn2   that converter made it, with --hw_backend trn2\n"
        "Or use the Hugging Face model that it was converted from."
    )
