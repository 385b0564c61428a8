"""A run keeps the commits that it began with, however the Hub's repositories move on."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml
from helpers.hf_folders import edited
from helpers.processes import metrics
from safetensors.torch import load_file

NAME = "someone/tiny"
LORA = "model_alignment_strategy.peft.lora_rank=2"


def train(hub, zoo, run_dir, steps, *overrides):
    return hub.command(
        "train",
        zoo.config("llama"),
        f"model.pretrained={NAME}",
        f"exp_manager.explicit_log_dir={run_dir}",
        f"trainer.max_steps={steps}",
        *overrides,
    )


def losses(run_dir):
    return [record["reduced_train_loss"] for record in metrics(run_dir)]


def move_on(hub, zoo):
    """Replace the model's weights, config and tokenizer, and go to a machine without caches."""
    weights = load_file(zoo.folder("llama") / "model.safetensors")
    doubled = {name: 2 * tensor for name, tensor in weights.items()}
    hub.push(NAME, edited(zoo, "llama", doubled, rms_norm_eps=0.01))
    hub.push(NAME, {"chat_template.jinja": "{{ 1 }}"})
    hub.empty_caches()


@pytest.fixture
def first(hub, zoo):
    return hub.push(NAME, zoo.folder("llama"))


def test_a_run_resumes_on_its_commit_after_the_model_has_moved_on(hub, zoo, first):
    train(hub, zoo, "unbroken", 3, LORA)
    train(hub, zoo, "resumed", 2, LORA)
    move_on(hub, zoo)
    train(hub, zoo, "resumed", 3, LORA)
    assert losses("resumed") == losses("unbroken")


def test_an_adapter_is_exported_over_its_own_commit(hub, zoo, first):
    train(hub, zoo, "run", 2, LORA)
    move_on(hub, zoo)
    hub.command("export", "run", "out")

    settings = json.loads(Path("out/adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == (NAME, first)
    tokens = torch.arange(5, 15)[None]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["run", "run/checkpoints/step-2", "run/config.yaml"])
def test_a_run_is_scored_on_its_own_commit(hub, zoo, first, target):
    train(hub, zoo, "run", 2, LORA)
    move_on(hub, zoo)
    output = hub.command("evaluate", target, "--json")
    scores = json.loads(output[output.index("{") : output.rindex("}") + 1])
    assert scores["val_loss"] == pytest.approx(metrics("run", "val_loss")[-1]["val_loss"])


@pytest.mark.slow
def test_a_checkpoint_predicts_on_its_own_commit(hub, zoo, first):
    train(hub, zoo, "run", 2, LORA)
    move_on(hub, zoo)
    Path("asked.jsonl").write_text('{"text": "w1 w2 w3"}\n')
    for source, out in (("run/model", "expected.jsonl"), ("run/checkpoints", "found.jsonl")):
        hub.command("predict", source, "asked.jsonl", "--out", out, "--max-new-tokens", 8)
    assert Path("found.jsonl").read_text() == Path("expected.jsonl").read_text()


@pytest.mark.slow
def test_a_pinned_model_predicts_as_its_files_do(hub, zoo, first):
    hub.push(NAME, zoo.folder("llama"), branch="refs/pr/1")
    move_on(hub, zoo)
    Path("asked.jsonl").write_text('{"text": "w1 w2 w3"}\n')
    sources = {"expected.jsonl": zoo.folder("llama"), "found.jsonl": f"{NAME}@refs/pr/1"}
    for out, source in sources.items():
        hub.command("predict", source, "asked.jsonl", "--out", out, "--max-new-tokens", 8)
    assert Path("found.jsonl").read_text() == Path("expected.jsonl").read_text()


@pytest.mark.slow
def test_the_card_names_a_pinned_base_as_the_hub_does(hub, zoo, first):
    train(hub, zoo, "run", 1, f"model.pretrained={NAME}@{first}")
    _, front_matter, _ = Path("run/model/README.md").read_text().split("---", 2)
    assert yaml.safe_load(front_matter)["base_model"] == NAME
