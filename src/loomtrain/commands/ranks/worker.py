"""What a rank does once it has connected: take its device, build its run, and do the work."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from loomtrain.commands import auto_layout
from loomtrain.commands.auto_layout import LayoutChoice, LayoutNote
from loomtrain.commands.ranks.same_commits import at_first_ranks_commits
from loomtrain.config import Config
from loomtrain.devices.base import Device
from loomtrain.engine.build import build
from loomtrain.engine.rank import RankRun
from loomtrain.engine.spec import RunSpec
from loomtrain.errors import PermanentError, RunError, UserError
from loomtrain.launch.control import RankControl, StepCounter
from loomtrain.launch.launcher import ConnectedRank
from loomtrain.launch.outcome import FailureKind, RankError
from loomtrain.parallel.mesh import Mesh
from loomtrain.resolve.layout import layout_of
from loomtrain.utils import console
from loomtrain.utils.out_of_memory import is_out_of_memory, line_about_memory
from loomtrain.utils.signals import PreemptionSignal

MEMORY_ADVICE = (
    "To use less memory, try parallel=auto, a smaller data.micro_batch_size, "
    "model.activations_checkpoint_granularity=full, distributed_strategy.zero_stage=3 on several "
    "devices, or a shorter data.seq_length."
)
# Running out of memory in these would happen again. Later, it may be due to fragmentation.
_FIRST_STEPS = 3

Work = Callable[[RankRun, RankControl], Any]


@dataclass(frozen=True)
class Job:
    """What every rank of every attempt is given."""

    spec: RunSpec
    device: Device
    work: Work
    deadline: float  # of trainer.max_time, on the wall clock


def run_rank(job: Job, choice: LayoutChoice, rank: ConnectedRank) -> Any:
    console.speak_if(rank.number == 0)
    if rank.restart_reason is not None:  # the screen has had it from the node
        console.say(rank.restart_reason, on_screen=False)
    config = auto_layout.agreed(choice.config, rank.store, rank.env.rank, rank.env.ranks)

    def note_layout_in_use() -> None:
        rank.fence.exit_if_replaced()
        if choice.note is not None and rank.env.is_first:  # which holds the run's lock by now
            choice.note.write_in_use(config)

    control = RankControl(
        stop=PreemptionSignal(job.deadline, config.trainer.shutdown_timeout),
        heartbeat=rank.heartbeat,
        steps=StepCounter(after_first=note_layout_in_use),
        fence=rank.fence,
    )
    try:
        return job.work(_build_run(job, config, rank), control)
    except UserError:
        raise
    except Exception as error:
        rank.fence.exit_if_replaced()  # before the error is noted or logged
        if not is_out_of_memory(error):
            raise
        steps = control.steps.count
        raise explain_out_of_memory(error, rank.env.rank, steps, config, choice.note) from error


def explain_out_of_memory(
    error: Exception, rank: int, steps: int, config: Config, note: LayoutNote | None
) -> RunError:
    """Return an error whose kind says whether a restart can help, after that many steps."""
    cause = line_about_memory(error)
    what_happened = f"Rank {rank} ran out of memory: {cause}"
    if note is not None and note.write_too_large(config):
        outlook = "At its next start, parallel=auto takes a layout that needs less."
        return RankError(f"{what_happened}\n{outlook}", FailureKind.LAYOUT_TOO_LARGE)
    if steps < _FIRST_STEPS:
        return PermanentError(f"{what_happened}\n{MEMORY_ADVICE}")
    return RunError(f"Out of memory: {cause}\n{MEMORY_ADVICE}")


def _build_run(job: Job, config: Config, rank: ConnectedRank) -> RankRun:
    spec = at_first_ranks_commits(job.spec, rank)
    config = replace(config, commits=spec.config.commits)
    device = job.device.setup(rank.env.local_rank, rank.env.local_ranks)
    layout = layout_of(config, rank.env.ranks)
    kv_heads = spec.architecture.kv_heads
    mesh = Mesh(layout, rank.number, device, kv_heads, config.trainer.hang_timeout)
    return build(replace(spec, config=config), mesh)
