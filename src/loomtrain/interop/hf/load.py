"""Pairing a model's parameters with the tensors of a Hugging Face folder."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from loomtrain.errors import UserError, short_list
from loomtrain.interop.hf.head_units import standardized
from loomtrain.interop.hf.memory_names import under_names_on_disk
from loomtrain.interop.hf.names import HfTensor, Rows, hf_tensor_layout
from loomtrain.interop.hf.stored import StoredParameter, StoredRows, StoredTensor, index_tensors
from loomtrain.models import Model
from loomtrain.models.param_spec import Part
from loomtrain.parallel.sharding import TensorChunk
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.target_scale import TargetScale
from loomtrain.utils.files import digest, file_digest
from loomtrain.utils.hub import ModelSource, weight_files

# Older files store these, though they are not weights.
_BUFFERS = ("position_ids", "inv_freq", ".attn.bias", ".attention.bias", "masked_bias")
_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")
_EMBEDDING = "embed.tokens.weight"
_LM_HEAD = "head.output.weight"


@dataclass(frozen=True)
class Pretrained:
    """A folder's weights, matched to a model. It holds no values, so each rank can be given it."""

    source: ModelSource
    files: tuple[Path, ...]  # that hold the weights
    found: dict[str, StoredParameter]  # by our names; the other parameters start from the seed
    notice: str | None  # what is missing or left over, for the user
    # That of the run which reads it. A stored regression head is in the user's units.
    target_scale: TargetScale | None = None
    new_tensors: tuple[str, ...] = ()  # of the head, by their Hugging Face names

    @cached_property
    def digest(self) -> str:
        """A hash of the weights' files, which stays the same wherever they are moved."""
        return digest([file_digest(path) for path in self.files])

    def read(self, chunk: TensorChunk) -> None:
        """Fill a chunk of a parameter that is in `found`."""
        values = self.found[chunk.name].read(chunk.slices)
        rows = chunk.slices[0]
        chunk.tensor.copy_(standardized(chunk.name, values, self.target_scale, rows))


def match_pretrained(
    source: ModelSource,
    model: Model,
    keep_classifier: bool,
    target_scale: TargetScale | None = None,
) -> Pretrained:
    """Pair a whole model's parameters with the tensors of `source`.

    The only values that this reads are those of a weight that is stored twice.
    """
    files = weight_files(source)
    unclaimed = under_names_on_disk(index_tensors(files), model.architecture.family)
    aliases = model.aliases()
    # A file may have a tied weight under any of the names that it would have if it were untied.
    untied = model.architecture.replace(tie_word_embeddings=False)

    found: dict[str, StoredParameter] = {}
    missing = []
    for hf_name, wanted in hf_tensor_layout(model).items():
        name = wanted.parts[0].name
        candidates = []
        for alias in aliases[name]:
            candidates += untied.hugging_face_names(alias)
        keys = _stored_keys([*candidates, hf_name], untied, unclaimed)

        is_replaced = model.spec_of(name).part is Part.CLASSIFIER and not keep_classifier
        if not keys or is_replaced:
            if not _may_be_new(name, model.architecture):
                raise _lacks_tensor(source, name, hf_name)
            missing.append(hf_name)
            continue

        tensor = _claim(keys, unclaimed)
        for rows in _rows_in(tensor, wanted, model, source):
            if rows.name not in found:
                found[rows.name] = StoredParameter(tuple(model.get_parameter(rows.name).shape), [])
            found[rows.name].parts.append(StoredRows(rows, tensor, wanted.transposed))

    unused = [name for name in unclaimed if not name.endswith(_BUFFERS)]
    new_tokens = model.architecture.vocab_size - found[_EMBEDDING].stored_rows
    notice = _notice(source, missing, unused, new_tokens)
    return Pretrained(source, tuple(files), found, notice, target_scale, tuple(missing))


def has_own_head(source: ModelSource, architecture: Architecture) -> bool:
    """Whether the LM head is stored, and differs from the embedding.

    `transformers` then does not tie the two, whatever the config says.
    """
    stored = under_names_on_disk(index_tensors(weight_files(source)), architecture.family)
    embedding_keys = _stored_keys(architecture.hugging_face_names(_EMBEDDING), architecture, stored)
    head_keys = _stored_keys(architecture.hugging_face_names(_LM_HEAD), architecture, stored)
    if not embedding_keys or not head_keys:
        return False
    return not stored[embedding_keys[0]].equals(stored[head_keys[0]])


def _stored_keys(
    hf_names: list[str], architecture: Architecture, stored: dict[str, StoredTensor]
) -> list[str]:
    """Return the stored tensors that go by one of those names, the preferred one first.

    A model that was saved without a head lacks the family's prefix.
    """
    bare_names = [name.removeprefix(architecture.family.prefix) for name in hf_names]
    return [name for name in dict.fromkeys(hf_names + bare_names) if name in stored]


def _may_be_new(name: str, architecture: Architecture) -> bool:
    """Whether a parameter belongs to a task's head. The norm after the last block does not."""
    final_norm = "head.norm." if architecture.causal else "head.final_norm."
    return name.startswith("head.") and not name.startswith(final_norm)


def _lacks_tensor(source: ModelSource, name: str, hf_name: str) -> UserError:
    advice = "Copy or download the model again."
    if name.startswith("blocks."):
        advice = "Check model.num_layers."
    return UserError(f"model.pretrained={source} has no tensor {hf_name}. {advice}")


def _claim(keys: list[str], unclaimed: dict[str, StoredTensor]) -> StoredTensor:
    """Remove and return the first of those tensors. Any of the others that equals it goes too."""
    preferred, *others = keys
    tensor = unclaimed.pop(preferred)
    for key in others:
        if tensor.equals(unclaimed[key]):
            del unclaimed[key]
    return tensor


def _rows_in(
    tensor: StoredTensor, wanted: HfTensor, model: Model, source: ModelSource
) -> list[Rows]:
    """Return the rows that a stored tensor gives us, or refuse it if it does not fit the model."""
    if tensor.dtype not in _FLOAT_TYPES:
        raise UserError(
            f"model.pretrained={source} has {tensor.key} as {tensor.dtype}. "
            "Use unquantized weights."
        )
    if tensor.shape == wanted.shape:
        return wanted.parts

    # The stored vocabulary may be smaller than the model's.
    rows = wanted.parts[0]
    has_token_rows = model.spec_of(rows.name).part is Part.VOCABULARY
    if has_token_rows and _has_fewer_rows(tensor.shape, wanted.shape):
        return [replace(rows, rows=range(tensor.shape[0]))]
    raise UserError(
        f"model.pretrained={source} has {tensor.key} as {list(tensor.shape)}, but the model needs "
        f"{list(wanted.shape)}. Remove the overrides that change the model's sizes."
    )


def _has_fewer_rows(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    if len(shape) != len(wanted) or shape[1:] != wanted[1:]:
        return False
    return 0 < shape[0] < wanted[0]


def _notice(
    source: ModelSource, missing: list[str], unused: list[str], new_tokens: int
) -> str | None:
    clauses = []
    if missing:
        clauses.append(f"newly initialized: {short_list(missing, 4)}")
    if unused:
        clauses.append(f"unused: {short_list(unused, 4)}")
    if new_tokens:
        clauses.append(f"rows for {new_tokens:,} new tokens start at the mean of the others")
    if not clauses:
        return None
    return f"Weights of {source}, {'; '.join(clauses)}."
