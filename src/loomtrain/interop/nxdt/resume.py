"""Starting a run from an NxDT checkpoint.

The checkpoint is converted once, into the cache, and is then a pretrained model like any other.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from loomtrain.errors import UserError
from loomtrain.interop.nxdt.convert import convert
from loomtrain.interop.nxdt.reader import NxdtFiles
from loomtrain.specs.families.architecture import Architecture
from loomtrain.utils.files import cached

_NOTICES = "notices.json"


@dataclass(frozen=True)
class Position:
    """Where a run goes on: after that many steps, and that many examples."""

    step: int
    consumed: int


class Converted(NamedTuple):
    folder: str
    notices: list[str]


def converted(source: str, architecture: Architecture, written_by: str | None) -> Converted:
    """Return a Hugging Face folder with the checkpoint's weights, and what to tell the user."""
    files = NxdtFiles(Path(source))
    versions = []
    for path in sorted(Path(source).rglob("*.pt")):
        status = path.stat()
        versions.append((str(path), status.st_size, status.st_ctime_ns))
    rank_files = [str(path) for path in files.files.values()]
    cache_key = [versions, rank_files, architecture.hf, written_by]

    convert_into = partial(_convert_into, source, files, architecture, written_by)
    folder = cached("imported", cache_key, convert_into)
    notices = json.loads((folder / _NOTICES).read_bytes())
    return Converted(str(folder), notices)


def _convert_into(
    source: str, files: NxdtFiles, architecture: Architecture, written_by: str | None, folder: Path
) -> None:
    written = convert(files, architecture, folder, written_by)
    if written.kv_heads != architecture.kv_heads:
        raise UserError(
            f"The copies of the key/value heads in {source} differ from one another, so dropping "
            f"any would change the model. Keep them all with model.num_kv_heads={written.kv_heads}."
        )
    (folder / _NOTICES).write_text(json.dumps(files.notices()))


def position_of(source: str, batch_size: int) -> Position:
    """Return where the run stood. If the examples are not told, assume full batches."""
    step, consumed = NxdtFiles(Path(source)).progress()
    if consumed is None:
        consumed = step * batch_size
    return Position(step, consumed)
