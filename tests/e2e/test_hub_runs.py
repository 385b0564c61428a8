"""A run keeps the commits that it began with, however the Hub's repositories move on."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml
from helpers.hf_folders import edited
from helpers.nodes import node_variables
from helpers.processes import metrics
from helpers.stored_runs import update_manifest
from safetensors.torch import load_file

NAME = "someone/tiny"
LORA = "model_alignment_strategy.peft.lora_rank=2"


def training(zoo, run_dir, steps, *overrides):
    return (
        "train",
        zoo.config("llama"),
        f"model.pretrained={NAME}",
        f"exp_manager.explicit_log_dir={run_dir}",
        f"trainer.max_steps={steps}",
        *overrides,
    )


def train(hub, zoo, run_dir, steps, *overrides):
    return hub.command(*training(zoo, run_dir, steps, *overrides))


def losses(run_dir):
    return [record["reduced_train_loss"] for record in metrics(run_dir)]


def move_on(hub, zoo, empties_caches=True):
    """Replace the model's weights, config and tokenizer, and go to a machine without caches."""
    weights = load_file(zoo.folder("llama") / "model.safetensors")
    doubled = {name: 2 * tensor for name, tensor in weights.items()}
    hub.push(NAME, edited(zoo, "llama", doubled, rms_norm_eps=0.01))
    hub.push(NAME, {"chat_template.jinja": "{{ 1 }}"})
    if empties_caches:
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


@pytest.mark.slow
def test_a_run_resumes_on_its_commit_after_the_data_has_moved_on(hub, zoo, first):
    def push_rows(seed):
        rows = "".join(json.dumps(row) + "\n" for row in zoo.rows("llama", seed=seed))
        return hub.push("datasets/someone/set", {"train.jsonl": rows})

    commit = push_rows(seed=0)
    data = "data.train_dir=hub:someone/set:train"
    train(hub, zoo, "unbroken", 3, data)
    train(hub, zoo, "resumed", 2, data)
    push_rows(seed=1)
    hub.empty_caches()
    assert f"someone/set@{commit}" in train(hub, zoo, "resumed", 3, data)
    train(hub, zoo, "pinned", 3, f"data.train_dir=hub:someone/set@{commit}:train")
    assert losses("resumed") == losses("pinned") == losses("unbroken")


@pytest.mark.slow
def test_a_run_that_recorded_no_commit_resumes_on_the_cached_one(hub, zoo, first):
    train(hub, zoo, "unbroken", 3, LORA)
    train(hub, zoo, "resumed", 2, LORA)
    for path in Path("resumed").glob("checkpoints/*/state.json"):
        state = json.loads(path.read_text())
        state["settings"].pop("commits", None)
        path.write_text(json.dumps(state))
        update_manifest(path)
    move_on(hub, zoo, empties_caches=False)
    train(hub, zoo, "newer", 1)
    hub.command("export", "resumed/checkpoints", "out")
    train(hub, zoo, "resumed", 3, LORA)
    assert losses("resumed") == losses("unbroken")


@pytest.mark.slow
def test_nodes_that_start_at_different_commits_train_the_first_nodes(hub, zoo, first):
    words = training(zoo, "two", 2, "trainer.num_nodes=2", "trainer.devices=1")
    first_node, second_node = node_variables(2)
    early = hub.start(*words, env=second_node)
    early.until(lambda: "model.safetensors" in hub.downloads())
    move_on(hub, zoo)
    late = hub.start(*words, env=first_node)
    assert (late.wait().status, early.wait().status) == (0, 0), late.output + early.output
    train(hub, zoo, "one", 2)
    assert losses("two") == pytest.approx(losses("one"), rel=1e-4)


@pytest.mark.slow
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
