"""Every layout on simulated GPUs, against `transformers`. A race would end the launch."""

from typing import NamedTuple

import pytest
from helpers.gpu_training import (
    BF16,
    UNCLIPPED,
    assert_equals_transformers,
    launch,
    only_once,
    train_on_gpus,
)
from helpers.layouts import layout
from helpers.simulated import try_on_gpus

from loomtrain.collectives import backends
from loomtrain.parallel import pipeline_parallel

EXPERTS = "mixtral_aligned"


class Case(NamedTuple):
    model: str
    settings: tuple
    bf16: bool = False
    compiled: bool = False

    def __str__(self):
        words = [f"{key}={value}" for key, value in self.settings]
        return " ".join([self.model, *words, "bf16" if self.bf16 else "fp32"])

    def job(self, zoo):
        precision = [BF16] if self.bf16 else []
        split = layout(micro=3, **dict(self.settings))
        compiling = f"compile.enabled={self.compiled}"
        return zoo.config(self.model), UNCLIPPED, compiling, *precision, *split


def in_both_precisions(model, compiled=False, **settings):
    return [Case(model, tuple(settings.items()), bf16, compiled) for bf16 in (False, True)]


# Each launch has its number of GPUs, and its cases. Only the first is quick.
LAUNCHES = {
    "two": (
        2,
        [
            *in_both_precisions("llama_tied", tp=2),
            *in_both_precisions("llama_tied", pp=2),
            *in_both_precisions("llama_tied", cp=2),
            *in_both_precisions(EXPERTS, ep=2),
            *in_both_precisions("llama_tied", zero=1),
            *in_both_precisions("llama_tied", zero=2),
            *in_both_precisions("llama_tied", zero=3),
        ],
    ),
    "four": (
        4,
        [
            *in_both_precisions("llama"),
            *in_both_precisions("llama", tp=4, recompute="full"),
            *in_both_precisions("llama_tied", pp=2, virtual_pp=2, zero=1),
            *in_both_precisions("llama_tied", pp=2, zero=3),
            *in_both_precisions("llama", zero=3, shard=2, recompute="full"),
            *in_both_precisions("llama", tp=2, cp=2),
            *in_both_precisions("bert_masked", tp=2, zero=2),
            *in_both_precisions(EXPERTS, tp=2, ep=2),
            *in_both_precisions(EXPERTS, ep=2, zero=2),
            *in_both_precisions(EXPERTS, ep=2, zero=3),
            Case("mixtral+lm", (("ep", 4),)),
            Case("qwen3_moe+lm", (("ep", 2), ("pp", 2))),
        ],
    ),
    "eight": (8, in_both_precisions("llama_tied", tp=2, pp=2, zero=1)),
    "compiled": (
        2,
        [
            *in_both_precisions("llama_tied", compiled=True, zero=3),
            Case("llama_tied", (("tp", 2),), bf16=True, compiled=True),
            Case("bert_masked", (("zero", 1),), compiled=True),
            Case(EXPERTS, (("zero", 2),), bf16=True, compiled=True),
        ],
    ),
}


@only_once
def trainings_of(zoo, launch_name):
    gpus, cases = LAUNCHES[launch_name]
    trainings = train_on_gpus(gpus, [case.job(zoo) for case in cases])
    return dict(zip(cases, trainings, strict=True))


def every_case():
    for launch_name, (_, cases) in LAUNCHES.items():
        marks = [] if launch_name == "two" else [pytest.mark.slow]
        for case in cases:
            yield pytest.param(launch_name, case, id=f"{launch_name}: {case}", marks=marks)


@pytest.mark.parametrize(("launch_name", "case"), list(every_case()))
def test_a_layout_trains_as_transformers_does(zoo, launch_name, case):
    found = trainings_of(zoo, launch_name)[case]
    assert_equals_transformers(found, zoo, case.model, case.bf16)


def launch_without_waiting(module_name, job):
    module = {"collectives": backends, "transfers": pipeline_parallel}[module_name]
    module.wait_for = lambda *works: None
    return launch(2, [job])


@pytest.mark.parametrize(
    ("unwaited", "settings", "in_flight"),
    [
        ("collectives", {"zero": 3}, "an all-gather"),
        ("collectives", {"zero": 1}, "an all-gather"),
        ("transfers", {"pp": 2}, "a transfer"),
    ],
)
def test_a_wait_that_is_removed_is_reported_as_a_race(zoo, unwaited, settings, in_flight):
    job = zoo.config("llama"), *layout(**settings)
    result = try_on_gpus(2, launch_without_waiting, unwaited, job)
    assert result.status != 0
    assert "Simulated GPU: Race: " in result.output
    assert f"memory that {in_flight} of " in result.output
