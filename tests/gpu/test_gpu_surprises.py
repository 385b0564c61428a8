"""What goes wrong on GPUs that are small, old or hidden, and with models stored in float16."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers.gpu_training import BF16, UNCLIPPED, assert_equals_transformers, train_on_gpus
from helpers.processes import run_cli
from helpers.simulated import ON_GPU, command_on_gpus, try_on_gpus
from helpers.zoo import load, write_rows

from loomtrain.errors import FAILED, MISTAKE

pytestmark = [pytest.mark.slow, pytest.mark.network]

TOKENS = [7, 20, 33, 12]
INTO_RUN = "exp_manager.explicit_log_dir=run"


def save_with_tokenizer(model, zoo, name):
    shutil.copytree(zoo.folder(name), "model")
    model.save_pretrained("model")


def overflowing_in_float16(zoo, name):
    """Save a model whose weights fit float16 and whose activations do not. Return it in fp32."""
    model = load(name, zoo.folder(name))
    mlp = model.model.layers[1].mlp
    with torch.no_grad():
        mlp.up_proj.weight *= 300
        mlp.down_proj.weight *= 3000
    save_with_tokenizer(model.half(), zoo, name)
    assert model(torch.tensor([TOKENS])).logits.isnan().all()
    return load(name, "model")


def predict(*words, gpus=1, **expectations):
    write_rows(Path("rows.jsonl"), [{"input_ids": TOKENS}])
    words = "predict", "model", "rows.jsonl", "--out", "answers.jsonl", *words
    return command_on_gpus(gpus, *words, **expectations)


@pytest.mark.parametrize(("gpu", "tolerance"), [("t4", 1e-4), ("h100", 0.03)])
def test_a_model_in_float16_predicts_without_overflowing(zoo, gpu, tolerance):
    model = overflowing_in_float16(zoo, "llama_classes")
    [expected] = model(torch.tensor([TOKENS])).logits.softmax(1).tolist()
    predict(model=gpu)
    answer = json.loads(Path("answers.jsonl").read_text())
    assert list(answer["probabilities"].values()) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("name", ["llama", "llama_classes"])
@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_a_model_that_gives_nan_predicts_nothing(zoo, name, accelerator):
    model = load(name, zoo.folder(name))
    with torch.no_grad():
        model.model.norm.weight[0] = torch.nan
    save_with_tokenizer(model, zoo, name)
    output = predict(f"trainer.accelerator={accelerator}", status=MISTAKE)
    assert "gives NaN" in output
    assert not Path("answers.jsonl").exists()


@pytest.mark.parametrize("gpus", [1, 2])
def test_predict_without_memory_says_what_to_change(zoo, gpus):
    shutil.copytree(zoo.folder("llama_classes"), "model")
    output = predict(gpus=gpus, status=FAILED, memory_mib=1)
    assert "trainer.accelerator=cpu" in output
    assert "Traceback" not in output


def test_the_advice_on_memory_names_nothing_that_is_on_already(zoo):
    words = "train", zoo.config("llama"), ON_GPU, INTO_RUN
    output = command_on_gpus(1, *words, status=FAILED, memory_mib=1)
    _, _, failure = output.partition("ran out of memory")
    assert "zero_stage=3" in failure
    assert "zero1" not in failure
    assert "expandable_segments" not in failure


def with_visible_gpus(visible, words):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    return run_cli(words)


@pytest.mark.parametrize("visible", ["", "2,3", "0,0"])
def test_a_list_that_hides_every_gpu_is_named(zoo, visible):
    words = "train", zoo.config("llama"), ON_GPU, INTO_RUN
    result = try_on_gpus(2, with_visible_gpus, visible, words)
    assert result.status == MISTAKE
    assert f"CUDA_VISIBLE_DEVICES={visible!r}" in result.output


def test_an_l4_trains_as_transformers_does(zoo):
    [found] = train_on_gpus(1, [(zoo.config("llama"), UNCLIPPED, BF16)], model="l4")
    assert_equals_transformers(found, zoo, "llama", bf16=True)
