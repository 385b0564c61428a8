"""A folder that the ranks of a group write together."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from loomtrain.collectives.group import Group
from loomtrain.errors import RunError, UserError
from loomtrain.utils.files import atomic_folder

T = TypeVar("T")
Write = Callable[[Path], object]  # puts some files into a folder


def write_together(out: Path, prepare: Callable[[], Sequence[Write]], group: Group) -> None:
    """Deal the writes among the ranks that see the first rank's storage. `out` appears once all have succeeded."""
    writes = _on_all(group, prepare)
    with ExitStack() as stack:

        def begin() -> Path | None:
            if group.rank:
                return None
            mark = stack.enter_context(atomic_folder(out)) / uuid.uuid4().hex
            mark.touch()
            return mark

        mine = _on_all(group, begin)
        mark = group.broadcast_object(lambda: mine)
        assert mark
        writers = [rank for rank, sees in enumerate(group.all_gather_object(_on_all(group, mark.exists))) if sees]
        share = writes[writers.index(group.rank) :: len(writers)] if group.rank in writers else []
        _on_all(group, lambda: [write(mark.parent) for write in share])
        if group.rank == 0:
            stack.callback(mark.unlink)
        _on_all(group, stack.close)


def _on_all(group: Group, action: Callable[[], T]) -> T:
    """Every rank acts, and all raise if one fails."""
    try:
        result = action()
    except Exception as error:
        group.all_gather_object((isinstance(error, UserError), str(error) or repr(error)))
        raise
    failures: list[tuple[bool, str] | None] = group.all_gather_object(None)
    for rank, failure in enumerate(failures):
        if failure:
            is_mistake, text = failure
            raise UserError(text) if is_mistake else RunError(f"The export failed on rank {rank}: {text}")
    return result
