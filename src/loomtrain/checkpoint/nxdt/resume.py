"""Starting a run from an NxDT checkpoint. It is converted once, into the cache, and is then a pretrained model."""

from dataclasses import dataclass
from pathlib import Path

from loomtrain.checkpoint.nxdt.convert import convert
from loomtrain.checkpoint.nxdt.reader import NxdtFiles, rank_files
from loomtrain.errors import UserError
from loomtrain.families.architecture import Architecture
from loomtrain.utils.files import cached


@dataclass(frozen=True)
class Position:
    step: int
    consumed: int


def is_nxdt(source: str | None) -> bool:
    return bool(source and rank_files(Path(source)))


def converted(source: str, architecture: Architecture) -> Path:
    files = NxdtFiles(Path(source))

    def make(folder: Path) -> None:
        if (heads := convert(files, architecture, folder).kv_heads) != architecture.kv_heads:
            raise UserError(
                f"The copies of the key/value heads in {source} differ from one another, so dropping any would change "
                f"the model. Keep them all with model.num_kv_heads={heads}."
            )

    stamps = [(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in sorted(Path(source).rglob("*.pt"))]
    return cached("imported", [stamps, [str(path) for path in files.files.values()], architecture.hf], make)


def position_of(source: str, batch_size: int) -> Position:
    step, consumed = NxdtFiles(Path(source)).position()
    return Position(step, step * batch_size if consumed is None else consumed)
