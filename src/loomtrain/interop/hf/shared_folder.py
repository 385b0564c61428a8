"""A folder that the ranks of a group write together."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from loomtrain.collectives.group import Group
from loomtrain.utils.fencing import Fence
from loomtrain.utils.files import atomic_folder, writing

Write = Callable[[Path], object]  # puts some files into a folder


def write_together(
    out: Path, prepare: Callable[[], Sequence[Write]], group: Group, fence: Fence | None = None
) -> None:
    """Deal the writes that `prepare` returns among the ranks that see the first rank's storage.

    They write to a draft, which becomes `out` once all have succeeded. All of `group` call this.
    """
    if fence is None:
        fence = Fence()
    writes = group.all_succeed(prepare)

    with ExitStack() as draft:

        def begin_on_first_rank() -> Path | None:
            return _begin_draft(out, draft, fence) if group.rank == 0 else None

        own_marker = group.all_succeed(begin_on_first_rank)
        marker = group.on_first_rank(lambda: own_marker)
        assert marker is not None
        share = _share_of(writes, marker, group)

        def write_share() -> None:
            for write in share:
                fence.exit_if_replaced()
                with writing(out):
                    write(marker.parent)

        group.all_succeed(write_share)
        group.all_succeed(draft.close)


def _begin_draft(out: Path, draft: ExitStack, fence: Fence) -> Path:
    """Create the draft of `out`, which closing `draft` completes. Return a marker file in it.

    The marker's name is random, so a rank that sees it has this very folder, and not another one
    at the same path.
    """
    fence.exit_if_replaced()
    folder = draft.enter_context(atomic_folder(out))
    marker = folder / uuid.uuid4().hex
    marker.touch()
    draft.callback(marker.unlink)
    draft.callback(fence.exit_if_replaced)  # before the draft is renamed or removed
    return marker


def _share_of(writes: Sequence[Write], marker: Path, group: Group) -> Sequence[Write]:
    """Return this rank's writes. A rank that cannot see the marker gets none."""
    sees_marker = group.all_succeed(marker.exists)
    sees_by_rank = group.gather_object(sees_marker)

    def choose_writers() -> list[int]:
        able = [rank for rank, sees in enumerate(sees_by_rank) if sees]
        return able[: len(writes)]

    writers = group.on_first_rank(choose_writers)
    if group.rank not in writers:
        return []
    return writes[writers.index(group.rank) :: len(writers)]
