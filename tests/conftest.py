import os
import socket
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import fsspec
import pytest
from helpers.machines import make_machine

from loomtrain.devices.cuda import cuda_is_present
from loomtrain.utils import console

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")  # the models are tiny
# Many tests compile from nothing. These spare each the same headers and probes; no graph changes.
os.environ.update(TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS="1", TORCHINDUCTOR_VEC_ISA_OK="1")
for name in ("CONF_FILE", "TRAIN_ITERS", "COMPILE"):
    os.environ.pop(name, None)
console.quiet_libraries()

# A test may be skipped only for what the machine lacks. Any other skip hides a test, so it fails.
EXPECTED_SKIPS = (
    "needs a GPU",
    "needs root",
    "needs AVX2",
    "needs torch 2.13",
    "needs the programs",
    "this CPU does not use loomtrain's kernel",
    "the tests run under nohup",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return failed_if_skipped_unexpectedly((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return failed_if_skipped_unexpectedly((yield))


def failed_if_skipped_unexpectedly(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        _, _, message = report.longrepr
        reason = message.removeprefix("Skipped: ")
        if not reason.startswith(EXPECTED_SKIPS):
            report.outcome = "failed"
            report.longrepr = f"Skipped for a reason that conftest.py does not expect: {reason}"
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not cuda_is_present():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["LOOMTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory, _own_cache):
    from helpers.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture
def machine(monkeypatch):
    return partial(make_machine, monkeypatch)


@pytest.fixture
def hub(tmp_path_factory):
    """A stand-in for the Hugging Face Hub on loopback, with no repositories and empty caches."""
    from helpers.stand_in_hub import serving

    with serving(tmp_path_factory.mktemp("hub")) as stand_in:
        yield stand_in


@pytest.fixture(scope="session")
def _s3_url():
    """The address of a real S3 server on loopback. It takes seconds to start, so tests share it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)],
        stderr=subprocess.DEVNULL,
    )
    try:
        for _ in range(600):
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def s3(monkeypatch, _s3_url):
    """A real S3 server on loopback, with an empty bucket."""
    variables = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": _s3_url,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with closing(HTTPConnection(_s3_url.removeprefix("http://"))) as connection:
        connection.request("POST", "/moto-api/reset")
        connection.getresponse().read()
    system = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    system.mkdir("bucket")
    yield system
    fsspec.get_filesystem_class("s3").clear_instance_cache()
