"""Telling a rank's own error in a process group from one that only says that it waited in vain.

The libraries raise the same types for both. So an error is first traced to them, by its type or its
origin, and only then is its text believed.
"""

import re
import traceback

import torch.distributed as dist

from loomtrain.launch.outcome import FailureKind, RankError

# In a wait for work that was started earlier, or in a compiled graph, only its words tell of gloo.
_FROM_GLOO = re.compile(
    r"\[[^\]\n]*\bgloo/[^\]\n]*:\d+\]"  # the place in its source
    r"|Application timeout caused pair closure"  # when another collective has timed out
)
_WAITED = re.compile(
    r"timed out|timeout|connection (closed|reset|refused)|broken pipe|read error|socket closed",
    re.IGNORECASE,
)
# NCCL's other results, such as a socket that cannot connect, are about this rank's own set-up.
_NCCL_WAITED = re.compile(
    r"ncclRemoteError|operation timeout|communicator was aborted|c10d key-value store"
)
_NCCL_HINT = "To see NCCL's own account, run again with NCCL_DEBUG=INFO."


def explain(error: Exception) -> RankError | None:
    """Return an error of the right kind in place of a library's, or None to keep it as it is."""
    text = str(error).strip()
    if _has_waited(error):
        message = f"Its connection to another rank broke or timed out: {text}"
        return RankError(message, FailureKind.PEER_LOST)
    if _is_from_nccl(error):
        return RankError(f"{text}\n{_NCCL_HINT}")
    return None


def _has_waited(error: Exception) -> bool:
    if isinstance(error, dist.DistStoreError | dist.DistNetworkError):
        return True
    if _is_from_nccl(error):
        return _NCCL_WAITED.search(str(error)) is not None
    return _is_from_group(error) and _WAITED.search(str(error)) is not None


def _is_from_nccl(error: Exception) -> bool:
    return isinstance(error, dist.DistBackendError) and "nccl" in str(error).lower()


def _is_from_group(error: Exception) -> bool:
    if not isinstance(error, RuntimeError):
        return False
    if isinstance(error, dist.DistError) or _FROM_GLOO.match(str(error)):
        return True
    for frame, _line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("torch.distributed."):
            return True
    return False
