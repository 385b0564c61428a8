"""`launcher=ray`, on a real local Ray."""

import json
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from helpers.faults import callbacks, fault
from helpers.long_run import EVERY
from helpers.nodes import listening_addresses
from helpers.paced_run import LONG, assert_within_rounding, losses_of, trains_on
from helpers.processes import ROOT, Process, command, gone, run_cli, start, summary

from loomtrain import load_config
from loomtrain.commands.ranks.ray import run_on_ray
from loomtrain.errors import FAILED, INTERRUPTED, MISTAKE

ON_RAY = ("launcher=ray", "exp_manager.explicit_log_dir=run")
PATIENCE = 400  # seconds, since Ray is slow to start
NOTICE = 60  # seconds from a node's notice to its end


@pytest.fixture
def private(tmp_path):
    """Yield the variables that keep Ray on this machine."""
    # Even with usage statistics off, Ray asks the clouds' metadata servers where it is, unless it
    # finds this file.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short_path:
        yield {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short_path,  # its sockets' paths have a limit
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which means loopback only, on Linux too
            "RAY_worker_niceness": "0",  # or the other tests would starve its workers
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": f"{ROOT}/src:{ROOT}/tests",
        }


def with_reports_written_down(words):
    """Run a command, and write what its first worker reports to Ray to the file `reports`."""
    from ray import train

    path = Path("reports").absolute()
    plain_init = train.RunConfig.__init__

    class Writer(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            with path.open("a") as file:
                print(json.dumps(metrics[0]), file=file)

    def init_with_writer(config, **settings):
        plain_init(config, **settings, callbacks=[Writer()])

    train.RunConfig.__init__ = init_with_writer
    return run_cli(words)


def find_process(processes, is_it):
    return next(filter(is_it, processes))


def test_two_workers_that_survive_a_kill_give_the_local_losses(zoo, private):
    """It makes further claims on the way, since each start of Ray is dear."""
    words = "train", zoo.config("llama"), f"{EVERY}=1"
    command(*words, "parallel=dp2", "exp_manager.explicit_log_dir=local")
    pause = fault("SIGSTOP", "forward", 3, once=True)
    on_ray = *words, *ON_RAY, "trainer.num_nodes=2", pause
    driver = Process(with_reports_written_down, on_ray, env=private)
    driver.until(Path("struck").exists, PATIENCE)

    started = psutil.Process(driver.pid).children(recursive=True)
    worker = find_process(started, lambda p: "RayTrainWorker" in "".join(p.cmdline()[:1]))
    paused_rank = find_process(started, lambda p: p.status() == psutil.STATUS_STOPPED)
    api_server = find_process(started, lambda p: "dashboard.py" in " ".join(p.cmdline()))
    servers_home = Path(api_server.environ()["HOME"])
    addresses = listening_addresses([psutil.Process(driver.pid), *started])
    worker.kill()
    paused_rank.resume()

    result = driver.wait(PATIENCE)
    assert result.status == 0, result.output
    assert gone(started)
    assert losses_of("run") == losses_of("local")
    assert "Resuming after step" in Path("run/log.txt").read_text()

    assert addresses == {"127.0.0.1"}
    assert servers_home != Path(private["HOME"])
    assert (servers_home / "ray_bootstrap_config.yaml").exists()
    for noise in ("Could not read", "Failed to query", "Reporting training result"):
        assert noise not in result.output

    reports = [json.loads(line) for line in Path("reports").read_text().splitlines()]
    assert "reduced_train_loss" in reports[0]
    assert reports[-1]["val_loss"] == summary("run")["val_loss"]


def how_ray_would_start(config):
    """Start and query nothing: `ray.init`, the API server and the metadata servers are mocks."""
    import ray
    from ray._common.usage import usage_lib
    from ray._private import node, ray_constants

    found = {"metadata queries": 0}

    def query_metadata():
        found["metadata queries"] += 1
        return "unknown"

    def api_server(self):
        usage_lib.get_cluster_config_to_report(str(Path.home() / "ray_bootstrap_config.yaml"))

    def init(address, include_dashboard, **_):
        node.Node.start_api_server(None)
        found["statistics"] = os.environ.get("RAY_USAGE_STATS_ENABLED")
        found["authentication"] = os.environ.get("RAY_AUTH_MODE")
        found["on the network"] = ray_constants.ENABLE_RAY_CLUSTER
        found["dashboard"] = include_dashboard
        found["folder's mode"] = Path(os.environ.get("RAY_TMPDIR", "/tmp")).stat().st_mode & 0o777
        found["workers' home"] = Path.home()
        raise SystemExit

    usage_lib.get_cloud_from_metadata_requests = query_metadata
    node.Node.start_api_server = api_server
    ray.init = init
    with pytest.raises(SystemExit):
        run_on_ray(load_config(config, ["launcher=ray"]), compile_only=False, work=print)
    if "RAY_TMPDIR" in os.environ:
        shutil.rmtree(os.environ["RAY_TMPDIR"])
    return found


@pytest.mark.parametrize(
    ("exported", "statistics"), [({}, "0"), ({"RAY_USAGE_STATS_ENABLED": "1"}, "1")]
)
def test_a_local_ray_keeps_to_this_machine_and_user(
    zoo, monkeypatch, tmp_path, exported, statistics
):
    for name in list(os.environ):
        if name.startswith("RAY_"):
            monkeypatch.delenv(name)
    env = exported | {"HOME": str(tmp_path)}
    result = Process(how_ray_would_start, zoo.config("llama"), env=env).wait()
    assert result.value == {
        "metadata queries": 0,
        "statistics": statistics,
        "authentication": "token",
        "on the network": False,
        "dashboard": False,
        "folder's mode": 0o700,
        "workers' home": tmp_path,
    }, result.output


def cluster_that_follows_files():
    """Run a head until the file `done` exists, and a second node while `second` does.

    The file `notice` gives that node notice that it will be taken away.
    """
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 80 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
    second_node = None
    while not Path("done").exists():
        is_wanted = Path("second").exists()
        if is_wanted and second_node is None:
            second_node = cluster.add_node(**small)
            Path("address").write_text(cluster.address)
        elif not is_wanted and second_node is not None:
            cluster.remove_node(second_node)
            second_node = None
        if Path("notice").exists():
            Path("notice").unlink()
            give_notice(cluster.address, second_node.node_id)
        time.sleep(0.1)
    cluster.shutdown()


def give_notice(address, node_id):
    from ray._raylet import GcsClient
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    deadline_ms = int(1000 * (time.time() + NOTICE))
    GcsClient(address=address).drain_node(node_id, DRAIN_NODE_REASON_PREEMPTION, "", deadline_ms)


@pytest.mark.slow
def test_a_job_whose_second_node_goes_and_comes_back_ends_as_an_unbroken_one(zoo, private):
    address = Path("address")
    second = Path("second")
    second.touch()
    cluster = Process(cluster_that_follows_files, env=private)
    try:
        cluster.until(lambda: address.exists() and address.read_text(), PATIENCE)
        words = "train", zoo.config("llama"), *ON_RAY, f"launcher.address={address.read_text()}"
        elastic = "trainer.num_nodes=2", "trainer.min_nodes=1"
        paced = callbacks("helpers.stalls.Paced", seconds=2)
        driver = start(*words, *elastic, *LONG, paced, env=private)
        trains_on(2, driver.until)
        second.unlink()
        trains_on(1, driver.until)
        second.touch()
        trains_on(2, driver.until)
        Path("hurry").touch()
        assert driver.wait(PATIENCE).status == 0, driver.output
    finally:
        Path("done").touch()
        cluster.wait()
    assert_within_rounding(zoo)


@pytest.mark.slow
def test_a_node_that_gets_notice_costs_neither_a_step_nor_one_of_the_failures(zoo, private):
    address = Path("address")
    Path("second").touch()
    cluster = Process(cluster_that_follows_files, env=private)
    try:
        cluster.until(lambda: address.exists() and address.read_text(), PATIENCE)
        words = "train", zoo.config("llama"), *ON_RAY, f"launcher.address={address.read_text()}"
        elastic = "trainer.num_nodes=2", "trainer.min_nodes=1", "launcher.max_failures=0"
        paced = callbacks("helpers.stalls.Paced", seconds=2)
        driver = start(*words, *elastic, *LONG, f"{EVERY}=0", paced, env=private)
        trains_on(2, driver.until)
        Path("notice").touch()
        driver.until(lambda: list(Path("run").glob("checkpoints/step-*/manifest.json")), NOTICE)
        Path("hurry").touch()
        assert driver.wait(PATIENCE).status == 0, driver.output
    finally:
        Path("done").touch()
        cluster.wait()
    assert "Resuming after step" in Path("run/log.txt").read_text()
    assert summary("run")["layout"]["dp"] == 1
    assert_within_rounding(zoo)


@pytest.mark.slow
def test_a_signal_to_the_driver_saves_and_a_mistake_is_not_tried_again(zoo, private):
    """The mistake is to resume the saved run with another seed."""
    words = "train", zoo.config("llama"), *ON_RAY, "parallel=dp2"
    driver = start(*words, fault("SIGWINCH", "forward", 2, seconds=4), env=private)
    driver.until(Path("struck").exists, PATIENCE)
    os.kill(driver.pid, signal.SIGINT)
    assert driver.wait().status == INTERRUPTED
    assert Path("run/checkpoints/step-2").exists()

    output = command(*words, "seed=1", env=private, status=MISTAKE)
    assert output.count("trains something else") == 1


# Leaves a file that names the GPUs of each node's process.
SITE_CUSTOMIZE = """
import os, sys
if "loomtrain.launch.process" in " ".join(sys.orig_argv):
    open("gpus-" + os.environ["CUDA_VISIBLE_DEVICES"], "w").close()
"""


@pytest.mark.slow
def test_two_workers_on_one_host_give_their_ranks_different_gpus(zoo, private):
    """The GPUs are only Ray's bookkeeping, so each node stops when it looks for them."""
    site = Path("site").absolute()
    site.mkdir()
    (site / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
    env = private | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 4}', "PYTHONPATH": f"{site}:{ROOT}/src"}
    four_gpus = "trainer.accelerator=cuda", "trainer.num_nodes=2", "trainer.devices=2"
    words = "train", zoo.config("llama"), *ON_RAY, *four_gpus, "data.micro_batch_size=1"
    assert "CUDA cannot be used" in command(*words, env=env, status=MISTAKE)

    gpus = []
    for path in Path().glob("gpus-*"):
        gpus.extend(path.name.removeprefix("gpus-").split(","))
    assert sorted(gpus) == ["0", "1", "2", "3"]


@pytest.mark.slow
def test_the_third_ctrl_c_ends_a_job_on_ray(zoo, private):
    hang = fault("SIGSTOP", "forward", 2, rank=0)
    driver = start("train", zoo.config("llama"), *ON_RAY, hang, env=private)
    driver.until(Path("struck").exists, PATIENCE)
    started = psutil.Process(driver.pid).children(recursive=True)
    for _ in range(3):
        os.kill(driver.pid, signal.SIGINT)
        time.sleep(0.5)

    result = driver.wait(60)
    assert result.status == FAILED
    assert "repeated Ctrl-C" in result.output
    assert gone(started, 120)  # Ray's own agents take a while to notice
