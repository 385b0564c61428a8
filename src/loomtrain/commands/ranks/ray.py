"""A job on a Ray cluster: what to ask Ray for, and what each of its nodes then runs.

A node imports this module before it has selected its device, so this must not import torch.
"""

import os
import pickle
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from loomtrain import devices
from loomtrain.commands.ranks.problems import usable_nodes
from loomtrain.config import Config
from loomtrain.errors import UserError, refuse
from loomtrain.launch.environment import NodeEnv
from loomtrain.launch.ray import Cluster, Ray, connected_to_ray, scaling_for
from loomtrain.launch.ray_worker import WorkerSettings
from loomtrain.resolve.layout import planned_ranks
from loomtrain.resolve.locate import METRICS_FILE
from loomtrain.resolve.validate import problems_of
from loomtrain.run.directory import RunDirectory
from loomtrain.specs.chips import detect
from loomtrain.specs.devices import DEVICES
from loomtrain.utils import console


@dataclass(frozen=True)
class Workers:
    count: int
    local_ranks: int  # of each
    resources: dict[str, float]  # that each asks for


def run_on_ray(
    config: Config,
    compile_only: bool,
    work: Callable[..., Any],
    resumes: bool = False,
    on_abort: Callable[[Exception], object] | None = None,
) -> Any:
    """Do what `run_node` does, on each worker. This process is no rank, so it never aborts."""
    with connected_to_ray(config.launcher.address) as cluster:
        workers = workers_for(config, cluster.resources)
        workers_config = _config_of_workers(config, workers)
        launcher = _make_launcher(config, workers_config, workers, cluster, resumes)
        console.say(f"Asking Ray for {workers.count} x {workers.resources}.")
        run_node = partial(_run_node, workers_config, compile_only, pickle.dumps(work), resumes)
        return launcher.run(run_node).unwrap()


def workers_for(config: Config, nodes: list[dict[str, float]]) -> Workers:
    """Decide what to ask of a cluster whose nodes have these resources."""
    resource = _device_resource(config.trainer.accelerator, nodes)
    most_on_a_node = 0
    if resource is not None:
        most_on_a_node = int(max(node.get(resource, 0) for node in nodes))
    ranks = planned_ranks(config, max(1, most_on_a_node))

    may_grow = bool(config.launcher.address)
    if resource is not None and not may_grow and ranks.total > most_on_a_node:
        raise UserError(
            f"Ray finds {most_on_a_node} {resource} here, for {ranks.total} ranks. "
            "Use fewer, or set launcher.address."
        )
    refuse(list(problems_of(config, ranks.total)))

    count = ranks.total // ranks.per_node
    if resource is None:
        return Workers(count, ranks.per_node, {"CPU": _share_of_cores(count, nodes)})
    return Workers(count, ranks.per_node, {resource: ranks.per_node})


def _device_resource(accelerator: str, nodes: list[dict[str, float]]) -> str | None:
    """Return Ray's name for the devices to train on, or None for the CPU."""
    offered = set().union(*nodes)
    if accelerator == "auto":
        for device in DEVICES.values():
            if device.ray_resource in offered:
                return device.ray_resource
        return None
    if accelerator == "xla":
        is_tpu = "TPU" in offered and not detect.on_neuron(accelerator)
        return DEVICES["tpu" if is_tpu else "neuron"].ray_resource
    return DEVICES[accelerator].ray_resource


def _share_of_cores(workers: int, nodes: list[dict[str, float]]) -> float:
    cores = [node.get("CPU", 0) for node in nodes]
    share = min(max(cores), sum(cores) / workers)
    if share >= 1:  # Ray takes fractions only below one
        return int(share)
    return int(share * 100) / 100


def _config_of_workers(config: Config, workers: Workers) -> Config:
    trainer = replace(config.trainer, devices=workers.local_ranks, num_nodes=workers.count)
    if "CPU" in workers.resources:  # a CPU job stays one, also on nodes that have accelerators
        trainer = replace(trainer, accelerator="cpu")
    return replace(config, trainer=trainer)


def _make_launcher(
    config: Config, workers_config: Config, workers: Workers, cluster: Cluster, resumes: bool
) -> Ray:
    from loomtrain.run.sole_writer import JOB_VARIABLE  # late, since it imports torch

    min_workers = _fewest_workers(config, workers) if resumes else workers.count
    scaling = scaling_for(workers.count, workers.resources, cluster.labels, min_workers)

    run_dir = RunDirectory(config).path
    (run_dir / "ray").mkdir(parents=True, exist_ok=True)
    storage = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=run_dir / "ray"))

    threads = max(1, int(workers.resources.get("CPU", 0)) // workers.local_ranks)
    worker_settings = WorkerSettings(
        local_ranks=workers.local_ranks,
        usable_nodes=partial(usable_nodes, workers_config, workers.local_ranks),
        variables={
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
            JOB_VARIABLE: storage.name,
        },
        metrics_file=run_dir / METRICS_FILE,
        seconds_to_save=config.trainer.shutdown_timeout,
        is_unfinished=_is_unfinished if resumes else None,
    )
    max_failures = config.launcher.max_failures
    return Ray(scaling, worker_settings, storage, max_failures, config.trainer.shutdown_timeout)


def _is_unfinished(summary: dict[str, Any]) -> bool:
    return summary["status"] != "finished"


def _fewest_workers(config: Config, workers: Workers) -> int:
    """Return trainer.min_nodes, or more if the layout could use none of so few."""
    min_nodes = config.trainer.min_nodes or workers.count
    if min_nodes > workers.count:
        raise UserError(
            f"trainer.min_nodes={min_nodes} is more than the job's {workers.count} nodes. "
            "Raise trainer.num_nodes."
        )
    for count in range(min_nodes, workers.count):
        if usable_nodes(config, workers.local_ranks, count) > 0:
            return count
    return workers.count


def _run_node(
    config: Config, compile_only: bool, pickled_work: bytes, resumes: bool, node: NodeEnv
) -> Any:
    """Select the device first, since both the work and `run_node` import torch."""
    device = devices.select(config, compile_only)
    from loomtrain.commands.ranks.node import run_node

    return run_node(config, device, node, pickle.loads(pickled_work), resumes)
