"""A job under Ray Train. A worker stands for a node: it holds the node's devices, and starts their ranks.

Ray calls its function in a thread, after importing torch. Ranks need signals, and their variables before that import.
"""

import json
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loomtrain import devices
from loomtrain.config import Config
from loomtrain.config.derive import planned_ranks
from loomtrain.config.registry import DEVICES, device_class
from loomtrain.config.validate import problems_of
from loomtrain.engine.run_dir import RunDirectory
from loomtrain.errors import Interrupted, RunError, UserError, refuse
from loomtrain.hardware import detect
from loomtrain.launch.environment import NodeEnv, free_port
from loomtrain.launch.process import SubprocessCall
from loomtrain.utils import console
from loomtrain.utils.signals import SIGNALS, handlers_restored

_SECONDS_BETWEEN_REPORTS = 0.5
# Ray's actors would print each report, and a warning a second where there is no dashboard.
_QUIET = {"worker_process_setup_hook": "loomtrain.utils.console.quiet_libraries"}


@dataclass(frozen=True)
class WorkerSpec:
    """What the driver hands each worker."""

    config: Config
    work: bytes  # pickled, because loading it imports torch
    compile_only: bool
    directory: Path  # the driver's, which relative paths start from
    metrics: Path
    stop: Path  # this file appears when the driver is signalled
    threads: str


def run_on_ray(config: Config, compile_only: bool, work: Callable[..., Any], restarts: int = 0) -> Any:
    """Ray restarts the workers by launcher.max_failures, not by `restarts`."""
    if not find_spec("ray"):
        raise UserError("launcher=ray needs Ray. In the clone, run: scripts/venv.sh ray, or pip install '.[ray]'")
    import ray

    address = config.launcher.address
    try:
        alone = {} if address else {"include_dashboard": False}
        ray.init(address or "local", logging_level="ERROR", runtime_env=dict(_QUIET), **alone)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"launcher.address={address} has no Ray cluster ({error}). Check `ray status`.") from error
    try:
        return _fit(config, work, compile_only, [node["Resources"] for node in ray.nodes() if node["Alive"]])
    finally:
        ray.shutdown()


def workers_for(config: Config, nodes: list[dict[str, float]]) -> tuple[int, int, dict[str, float]]:
    """How many workers, the ranks of each, and the resources that each asks for."""
    asked = config.trainer.accelerator
    if asked == "xla":
        asked = "tpu" if any("TPU" in node for node in nodes) and not detect.on_neuron(asked) else "neuron"
    resources = {name: resource for name in DEVICES if (resource := device_class(name).ray_resource)}
    offered = (name for name in resources.values() if any(name in node for node in nodes))
    resource = next(offered, None) if asked == "auto" else resources.get(asked)
    most = int(max(node.get(resource, 0) for node in nodes)) if resource else 1
    ranks, each = planned_ranks(config, most or 1)
    if resource and not config.launcher.address and ranks > most:  # a cluster may still grow
        raise UserError(f"Ray finds {most} {resource} here, for {ranks} ranks. Use fewer, or set launcher.address.")
    refuse(list(problems_of(config, ranks)))
    if resource:
        return ranks // each, each, {resource: each}
    cores = [node.get("CPU", 0) for node in nodes]
    share = min(max(cores), sum(cores) / (ranks // each))
    return ranks // each, each, {"CPU": int(share) or int(share * 100) / 100}  # only less than one may be a fraction


def _fit(config: Config, work: Callable[..., Any], compile_only: bool, nodes: list[dict[str, float]]) -> Any:
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    workers, each, resources = workers_for(config, nodes)
    directory = RunDirectory(config).path
    (directory / "ray").mkdir(parents=True, exist_ok=True)
    storage = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=directory / "ray"))
    # A CPU job stays one, also on nodes that have accelerators.
    accelerator = "cpu" if "CPU" in resources else config.trainer.accelerator
    spec = WorkerSpec(
        replace(config, trainer=replace(config.trainer, devices=each, num_nodes=workers, accelerator=accelerator)),
        pickle.dumps(work),
        compile_only,
        Path.cwd(),
        directory / "metrics.jsonl",
        storage / "stop",
        os.environ.get("OMP_NUM_THREADS") or str(max(1, int(resources.get("CPU", 0)) // each)),
    )
    console.say(f"Asking Ray for {workers} x {resources}.")
    scaling = train.ScalingConfig(num_workers=workers, use_gpu="GPU" in resources, resources_per_worker=resources)
    failures = train.FailureConfig(max_failures=config.launcher.max_failures)
    trainer = TorchTrainer(
        _worker,
        train_loop_config={"spec": spec},
        torch_config=TorchConfig(backend="gloo"),  # for the workers; the ranks make their own group
        scaling_config=scaling,
        run_config=train.RunConfig(name=storage.name, storage_path=str(storage.parent), failure_config=failures),
    )
    # In the main thread Ray would take Ctrl-C for itself, and end the workers before they save.
    with handlers_restored(), ThreadPoolExecutor(1) as pool:
        for number in SIGNALS:
            signal.signal(number, lambda *_: spec.stop.touch())
        try:
            result = pool.submit(trainer.fit).result().return_value
        except train.TrainingFailedError as error:
            raise RunError(f"Ray gave up (launcher.max_failures={config.launcher.max_failures}): {error}") from error
    if isinstance(result, Exception):
        raise result
    return result


def _worker(given: dict[str, WorkerSpec]) -> Any:
    import ray.train
    import torch.distributed as dist

    from loomtrain.collectives.group import Group

    workers = Group(list(range(dist.get_world_size())), dist.get_rank())
    spec = given["spec"]
    address, port = workers.all_gather_object((ray.util.get_node_ip_address(), free_port()))[0]
    node = NodeEnv(workers.rank, workers.size, address, port, "Ray")
    call = SubprocessCall(_node, spec, node, cwd=spec.directory, OMP_NUM_THREADS=spec.threads)
    new_metrics = _new_metrics(spec.metrics)
    ended: list[Any] = []  # this node's result or error, once there is one
    stopping = False
    try:
        while True:
            time.sleep(_SECONDS_BETWEEN_REPORTS)
            if not stopping and (stopping := spec.stop.exists()):
                call.process.terminate()
            if not ended and call.process.poll() is not None:
                ended.append(_result_or_error(call))
            # Every worker must report as often as the others, and none may wait for a node that has failed.
            results, metrics = zip(*workers.all_gather_object((ended, next(new_metrics))), strict=True)
            if metrics[0]:
                ray.train.report(metrics[0])
            errors = [each[0] for each in results if each and isinstance(each[0], Exception)]
            if errors and isinstance(errors[0], RunError):
                raise errors[0]  # so that Ray tries again
            if errors or all(results):
                return (errors or ended)[0]
    finally:
        call.process.kill()


def _result_or_error(call: SubprocessCall) -> Any:
    try:
        return call.result()
    except (UserError, RunError, Interrupted) as error:
        return error


def _new_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Each time it is asked, the latest of every metric that the run has logged since it was last asked."""
    known, read = (path.stat().st_ino, path.stat().st_size) if path.exists() else (None, 0)
    while True:
        lines = []
        if path.exists():
            with path.open("rb") as file:
                inode = os.fstat(file.fileno()).st_ino  # a resume writes the file anew
                known, read = inode, read if inode == known else 0
                file.seek(read)
                lines = file.read().split(b"\n")[:-1]
                read += sum(len(line) + 1 for line in lines)
        yield {name: value for line in lines for name, value in json.loads(line).items()}


def _node(spec: WorkerSpec, node: NodeEnv) -> Any:
    console.quiet_libraries()
    device = devices.select(spec.config, spec.compile_only)
    from loomtrain.launch.node import run_node

    return run_node(spec.config, device, node, pickle.loads(spec.work))
