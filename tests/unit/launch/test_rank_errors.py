"""The kind of a rank's error follows from where it arose, and only then from what it says."""

import errno
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from loomtrain.collectives.group import wait_for
from loomtrain.errors import RunError
from loomtrain.launch.outcome import FailureKind, RankError
from loomtrain.launch.rank import explained_errors
from loomtrain.utils.files import DiskFullError


@pytest.fixture
def group_with_silent_peer(monkeypatch):
    """Yield the first of two ranks of a real process group. The second takes part in nothing."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()

    def join(rank):
        return dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60))

    with ThreadPoolExecutor(2) as threads:
        groups = list(threads.map(join, range(2)))
    groups[0].set_timeout(timedelta(seconds=0.2))
    yield groups[0]


def call_torch(group):
    dist.all_reduce(torch.ones(1), group=group)


def start_and_wait(group):
    wait_for(group.allreduce([torch.ones(1)]))


def wait_as_a_compiled_graph_does(group):
    """No frame of torch.distributed is then on the way."""
    group.allreduce([torch.ones(1)]).wait()


def wait_for_one_of_several(group):
    """Buckets are reduced side by side. One's time-out ends the others in other words."""
    works = [group.allreduce([torch.ones(1)]) for _ in range(4)]
    wait_for(works[-1])


@pytest.mark.parametrize(
    "collective",
    [call_torch, start_and_wait, wait_as_a_compiled_graph_does, wait_for_one_of_several],
)
def test_a_collective_that_times_out_has_lost_a_peer(group_with_silent_peer, collective):
    with pytest.raises(RankError) as raised, explained_errors():
        collective(group_with_silent_peer)
    assert raised.value.kind is FailureKind.PEER_LOST


def test_a_wrong_call_of_a_collective_stays_the_ranks_own(group_with_silent_peer):
    too_short = torch.ones(1)
    with pytest.raises(RuntimeError) as raised, explained_errors():
        dist.all_gather([too_short, too_short], torch.ones(2), group=group_with_silent_peer)
    assert not isinstance(raised.value, RankError)


class FailedWork:
    def __init__(self, error):
        self.error = error

    def wait(self):
        raise self.error


def nccl_error(result, last_error):
    """Word it as torch's ProcessGroupNCCL does."""
    return dist.DistBackendError(
        "NCCL error in: NCCLUtils.cpp:93, unhandled error, NCCL version 2.29.7\n"
        f"{result}: See above.\nLast error:\n{last_error}"
    )


@pytest.mark.parametrize(
    "error",
    [
        nccl_error("ncclUnhandledCudaError", "Cuda failure 'unknown error'"),
        nccl_error("ncclInvalidUsage", "Duplicate GPU detected"),
        nccl_error("ncclSystemError", "Connect to 10.0.0.2<4000> failed : Connection timed out"),
    ],
)
def test_nccls_own_failure_is_shown_with_the_way_to_learn_more(error):
    with pytest.raises(RankError) as raised, explained_errors():
        wait_for(FailedWork(error))
    assert raised.value.kind is FailureKind.ERROR
    assert str(error) in str(raised.value)
    assert "NCCL_DEBUG=INFO" in str(raised.value)


def test_nccls_word_that_a_peer_is_gone_is_no_error_of_this_rank():
    with pytest.raises(RankError) as raised, explained_errors():
        raise nccl_error("ncclRemoteError", "Connection closed by remote peer")
    assert raised.value.kind is FailureKind.PEER_LOST


def test_a_kernels_error_that_surfaces_in_a_wait_stays_the_ranks_own():
    error = RuntimeError("CUDA error: an illegal memory access was encountered")
    with pytest.raises(RuntimeError) as raised, explained_errors():
        wait_for(FailedWork(error))
    assert raised.value is error


def test_a_store_that_times_out_has_lost_a_peer():
    with pytest.raises(RankError) as raised, explained_errors():
        dist.HashStore().wait(["never set"], timedelta(seconds=0.01))
    assert raised.value.kind is FailureKind.PEER_LOST


@pytest.mark.parametrize(
    "text", ["my metrics upload timed out", "Connection reset by peer", "gloo or NCCL, who knows"]
)
def test_any_other_error_stays_the_ranks_own_whatever_it_says(text):
    error = RuntimeError(text)
    with pytest.raises(RuntimeError) as raised, explained_errors():
        raise error
    assert raised.value is error


def test_a_full_disk_is_a_message_and_no_bug():
    with pytest.raises(RunError, match=r"^OSError: \[Errno 28\] Full$"), explained_errors():
        raise OSError(errno.ENOSPC, "Full")


def test_a_full_disk_keeps_its_own_message():
    with pytest.raises(RunError, match=r"^model could not be written"), explained_errors():
        raise DiskFullError(errno.ENOSPC, "Full", "model")
