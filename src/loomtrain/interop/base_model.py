"""Finding the pretrained model that holds a LoRA checkpoint's frozen weights."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from loomtrain import models
from loomtrain.checkpoint.checkpoint import Checkpoint, OpenBase
from loomtrain.checkpoint.commits import commits_of
from loomtrain.checkpoint.meta import CheckpointMeta
from loomtrain.collectives.group import ALONE, Group
from loomtrain.errors import UserError
from loomtrain.interop.hf.load import Pretrained, match_pretrained
from loomtrain.parallel.sharding import TensorChunk
from loomtrain.utils.hub import ModelSource, model_source
from loomtrain.utils.storage import Folder


@dataclass(frozen=True)
class _Base:
    pretrained: Pretrained

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        stored = self.pretrained.found.get(name)
        return stored.shape if stored else None

    def read(self, chunk: TensorChunk) -> None:
        self.pretrained.read(chunk)


def open_checkpoint(
    folder: Folder, group: Group = ALONE, base_elsewhere: ModelSource | None = None
) -> Checkpoint:
    """Verify and open a checkpoint. `base_elsewhere` is where its base may have been moved to."""
    return Checkpoint.checked(folder, group, base_opener(base_elsewhere))


def base_opener(elsewhere: ModelSource | None) -> OpenBase:
    """Return how to open a base: `elsewhere` if that has its weights, or else where it was."""
    return partial(_open_base, elsewhere)


def _open_base(elsewhere: ModelSource | None, checkpoint: Folder, meta: CheckpointMeta) -> _Base:
    base = meta.model.base
    assert base is not None
    model = models.create(meta.model.architecture, meta.model.head)
    if elsewhere:
        with suppress(UserError):
            pretrained = match_pretrained(elsewhere, model, keep_classifier=False)
            if pretrained.digest == base.digest:
                return _Base(pretrained)

    try:
        source = model_source(base.source, commits_of(meta))
        pretrained = match_pretrained(source, model, keep_classifier=False)
    except UserError as error:
        is_gone = Path(base.source).is_absolute() and not Path(base.source).exists()
        problem = "is gone" if is_gone else f"cannot be read ({error})"
    else:
        if pretrained.digest == base.digest:
            return _Base(pretrained)
        problem = "has changed since"
    raise UserError(
        f"{checkpoint} holds a LoRA adapter for the base model {base.source}, which {problem}. "
        "Put the original weights back there. To resume or evaluate, you can also name a copy "
        "with model.pretrained."
    )
