"""One rank's life, under any launcher: connect, run the function, and tell how it has ended."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch.distributed as dist

from loomtrain.collectives.encoding import Json, set_job_secret
from loomtrain.collectives.store import StoreGroup
from loomtrain.errors import RunError, UserError
from loomtrain.launch import group_errors
from loomtrain.launch.control import Heartbeat
from loomtrain.launch.environment import RankEnv
from loomtrain.launch.launcher import ConnectedRank, LaunchSettings
from loomtrain.launch.outcome import Failure
from loomtrain.launch.rendezvous import (
    ENVIRONMENT_URL,
    connect,
    disconnect,
    keep_to_loopback_if_local,
)
from loomtrain.launch.ring import Ring
from loomtrain.launch.secret import agree_on_secret
from loomtrain.utils import console
from loomtrain.utils.fencing import Fence
from loomtrain.utils.files import DiskFullError


@dataclass(frozen=True)
class RankRunner:
    """Runs a function as one rank. All of a node's ranks have equal runners, but for `env`."""

    settings: LaunchSettings
    env: RankEnv
    heartbeat: Heartbeat
    abort: Callable[[Failure], None]  # ends a process that is stuck when another rank has failed
    needs_ring: bool  # no one supervisor sees all of the job's ranks
    url: str = ENVIRONMENT_URL
    restart_reason: str | None = None

    def run(self, function: Callable[[ConnectedRank], Any]) -> Any:
        settings = self.settings
        fence = Fence()
        give_up = partial(self._give_up, fence)

        # Errors are explained inside the ring's block, so that the ring can pass on their kind.
        with ExitStack() as stack, explained_errors():
            keep_to_loopback_if_local(self.env)  # first, since `init_method` may load a library
            url = settings.init_method(self.url)
            store = connect(settings.backend, self.env, url, settings.hang_timeout)
            if self.needs_ring:
                stack.enter_context(Ring(store, self.env, settings.node_timeout, give_up))
            self.heartbeat.note_connected()

            number = dist.get_rank()
            self._share_secret(store, number)
            rank = ConnectedRank(
                self.env, number, store, self.heartbeat, fence, self.restart_reason
            )
            value = function(rank)
            disconnect(store, self.env)
        return value

    def _share_secret(self, store: dist.Store, number: int) -> None:
        if self.env.ranks == 1:
            return
        all_ranks = list(range(self.env.ranks))
        group = StoreGroup(all_ranks, number, store, name="secret", encoding=Json())
        set_job_secret(agree_on_secret(group, self.settings.secret_folders()))

    def _give_up(self, fence: Fence, failure: Failure) -> None:
        """End this rank, which is stuck, with the failure that the ring has told it of."""
        fence.exit_if_replaced()
        seconds = self.heartbeat.silent_seconds
        if seconds > self.settings.hang_timeout:  # after which NCCL aborts the ranks that wait
            hint = (
                f"No step had ended for {seconds:.0f} seconds, so that rank may only have waited "
                "for one that hangs."
            )
            failure = replace(failure, message=f"{failure.message}\n{hint}")
        self.abort(failure)


@contextmanager
def explained_errors() -> Iterator[None]:
    """Keep an error in the rank's log, and turn those that are no bugs into messages."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        console.log(traceback.format_exc().strip(), always=True)
        if isinstance(error, DiskFullError):  # which has its message already
            raise
        if isinstance(error, OSError):  # such as a store that does not answer
            raise RunError(f"{type(error).__name__}: {error}") from error
        explained = group_errors.explain(error)
        if explained is not None:
            raise explained from error
        raise
