"""Every task, family and kind of attention on simulated GPUs."""

from functools import cache

import numpy as np
import pytest
from helpers import labelled
from helpers.gpu_training import (
    BF16,
    UNCLIPPED,
    assert_equals_transformers,
    assert_same,
    only_once,
    train,
    train_on_gpus,
)
from helpers.indexed import write_indexed
from helpers.layouts import dpo, layout
from helpers.one_device import run_of
from helpers.zoo import BY_FAMILY, LENGTH, VOCABULARY, WORDS, write_rows

pytestmark = pytest.mark.slow

ALIGN = "model_alignment_strategy"
NO_VALIDATION = "data.val_dir=null"


def pairs(zoo, method):
    *words, _dpo = dpo(zoo)
    return *words, method


def prompts(zoo):
    rows = []
    for index in range(20):
        prompt = " ".join(WORDS[index : index + 1 + index % 4])
        rows.append({"prompt": prompt, "completion": " ".join(WORDS[30 : 31 + index % 5])})
    data = write_rows(zoo.root / "prompts.jsonl", rows)
    packed_lora = f"{ALIGN}.sft.packing=true", f"{ALIGN}.peft.lora_rank=4"
    return zoo.config("llama"), f"data.train_dir={data}", NO_VALIDATION, *packed_lora


def megatron_documents(zoo):
    random = np.random.default_rng(0)
    documents = [random.integers(5, VOCABULARY, 3 + index) for index in range(50)]
    prefix = zoo.root / "documents"
    write_indexed(prefix, documents)
    data = "data.train_dir=null", NO_VALIDATION, f"data.data_prefix=[{prefix}]"
    return zoo.config("llama"), *data


def full_rows(zoo, model):
    """Rows of one length go to SDPA, and so in bf16 to cuDNN or to the flash kernel."""
    random = np.random.default_rng(0)
    rows = [{"input_ids": random.integers(5, VOCABULARY, LENGTH).tolist()} for _ in range(36)]
    data = write_rows(zoo.root / "full.jsonl", rows)
    return zoo.config(model), f"data.train_dir={data}", NO_VALIDATION


def labelled_rows(task):
    return lambda zoo: labelled.case(zoo, "bert_masked", task)


# The CPU's results for these are compared with `transformers` and PEFT in tests/distributed/.
JOBS = {
    **{task: labelled_rows(task) for task in labelled.CASES},
    "megatron_lm": megatron_documents,
    "packed SFT with LoRA": prompts,
    "DPO": dpo,
    "ORPO": lambda zoo: pairs(zoo, f"{ALIGN}.orpo.beta=0.1"),
    "rows of one length": lambda zoo: full_rows(zoo, "llama"),
    "rows of one length, both ways": lambda zoo: full_rows(zoo, "bert_masked"),
    "deterministic": lambda zoo: (zoo.config("llama"), "trainer.deterministic=true"),
}
LANGUAGE_MODELS = [name for name in BY_FAMILY if name.endswith(("+lm", "+masked"))]
# Their heads suit the flash kernel. With a window on one side, and on both.
WINDOWED_IN_BF16 = ["phi3+lm", "modernbert+masked"]


@only_once
def jobs_on_two_gpus(zoo, bf16):
    precision = [BF16] if bf16 else []
    jobs = [(*job(zoo), UNCLIPPED, *precision, *layout(zero=2, micro=6)) for job in JOBS.values()]
    return dict(zip(JOBS, train_on_gpus(2, jobs), strict=True))


@cache
def job_on_the_cpu(zoo, name):
    return train(run_of(*JOBS[name](zoo), UNCLIPPED))


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_on_two_gpus_as_on_one_cpu(zoo, name, bf16):
    assert_same(jobs_on_two_gpus(zoo, bf16)[name], job_on_the_cpu(zoo, name), bf16)


@only_once
def families_on_a_gpu(zoo):
    jobs = [(zoo.config(name), UNCLIPPED, *layout(micro=12)) for name in LANGUAGE_MODELS]
    return dict(zip(LANGUAGE_MODELS, train_on_gpus(1, jobs), strict=True))


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_family_trains_as_in_transformers(zoo, name):
    assert_equals_transformers(families_on_a_gpu(zoo)[name], zoo, name)


@pytest.mark.parametrize("name", WINDOWED_IN_BF16)
def test_a_window_in_the_flash_kernel_is_that_of_transformers(zoo, name):
    [found] = train_on_gpus(1, [(zoo.config(name), UNCLIPPED, BF16)])
    assert_equals_transformers(found, zoo, name, bf16=True)


@pytest.mark.parametrize(("model", "bf16"), [("a100", True), ("b200", True), ("t4", False)])
def test_other_gpus_train_experts_as_transformers_does(zoo, model, bf16):
    precision = [BF16] if bf16 else []
    job = zoo.config("mixtral_aligned"), UNCLIPPED, *precision
    [found] = train_on_gpus(1, [job], model=model)
    assert_equals_transformers(found, zoo, "mixtral_aligned", bf16)
