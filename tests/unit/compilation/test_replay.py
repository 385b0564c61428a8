"""Calling a compiled graph again without torch.compile."""

import pytest
import torch
from torch import nn

from loomtrain.compilation.replay import Replays
from loomtrain.utils import torch_private


class Part(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.weight = nn.Parameter(torch.full((3,), value))
        self.offset = 1

    def compute(self, x, y):
        offset = self.offset if self.training else 0
        return y - x, x * self.weight + offset * x.shape[0]


class Runner:
    """Runs parts as the `Compiler` does, and counts the calls that torch.compile sees."""

    def __init__(self):
        torch.compiler.reset()
        self.replays = Replays()
        self.backend = self.replays.watching(lambda traced, inputs: traced.forward)
        self.checked_calls = 0

    def __call__(self, part, *inputs):
        replayed = self.replays.replay(part.compute, inputs)
        if replayed is not None:
            return replayed
        self.checked_calls += 1
        for tensor in inputs:
            torch_private.mark_length_dynamic(tensor, 8)
        compiled = torch.compile(part.compute, backend=self.backend, fullgraph=True, dynamic=False)
        result = compiled(*inputs)
        self.replays.learn(part.compute, inputs, result)
        return result

    def assert_right(self, part, length):
        inputs = torch.randn(length, 3), torch.randn(length, 3)
        torch.testing.assert_close(self(part, *inputs), part.compute(*inputs))


@pytest.fixture
def runner():
    return Runner()


def test_after_each_parts_first_call_one_part_is_checked_for_each_new_length(runner):
    parts = [Part(2.0), Part(3.0), Part(4.0)]
    for length in (5, 5, 7, 7, 5):
        for part in parts:
            runner.assert_right(part, length)
    assert runner.checked_calls == len(parts) + 2


def test_training_and_validation_keep_their_own_graphs(runner):
    part = Part(2.0)
    for training in (True, False, True, False):
        runner.assert_right(part.train(training), 5)
    assert runner.checked_calls == 2


def test_a_replay_reads_the_weights_as_they_are_now(runner):
    part = Part(2.0)
    runner.assert_right(part, 5)
    part.weight.data = torch.full((3,), 9.0)
    runner.assert_right(part, 5)


def test_a_call_with_one_tensor_as_both_inputs_teaches_nothing(runner):
    part = Part(2.0)
    x = torch.randn(5, 3)
    runner(part, x, x)
    runner.assert_right(part, 5)


def test_once_stopped_it_follows_changes_to_a_part(runner):
    part = Part(2.0)
    runner.assert_right(part, 5)
    runner.replays.stop()
    for offset in (2, 3):
        part.offset = offset
        runner.assert_right(part, 5)
