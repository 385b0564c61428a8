"""Today's code, given the command that began a release's run, finds it and ends as the release did.

The runs leave most settings unset, so these tests fail if a new default reaches a run that began
without it.
"""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers.oracle import assert_rounding
from helpers.processes import command, metrics, summary
from helpers.stored_runs import NAMES, restore
from safetensors.torch import load_file

# The release read its inputs wrongly, so today's result must differ.
MISREAD = "9d2b548/misread_inputs"
FINISHED = [name for name in NAMES if name.endswith("_finished")]
STOPPED = [name for name in NAMES if name not in FINISHED and name != MISREAD]
WITH_ADAPTER = [name for name in STOPPED if "lora" in name]
WITHOUT_DROPOUT = [name for name in STOPPED if "dropout" not in name]


def slow_except(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def run_directories():
    return [path.parent for path in Path.cwd().rglob("metrics.jsonl")]


def files_in(folder):
    """Return each file's content, and when it was written."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def load_model(folder):
    """Load with `transformers`, which must find every weight and no other."""
    [class_name] = transformers.AutoConfig.from_pretrained(folder).architectures
    model_class = getattr(transformers, class_name)
    model, report = model_class.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model


def load_adapter(folder):
    return peft.PeftModel.from_pretrained(load_model("llama"), folder)


@torch.no_grad()
def probe_logits(model, run):
    return model(torch.tensor([run.probe])).logits[0, ..., :8].flatten()


def evaluate(*words):
    output = command("evaluate", *words, "--json")
    scores, _ = json.JSONDecoder().raw_decode(output, output.rindex("{\n"))
    return scores


def assert_same_figures(actual, expected):
    """Today's code may report more figures than the release did."""
    if expected.get("val_pearson") == 0:  # its score for predictions that lie far from the targets
        expected = {key: value for key, value in expected.items() if key != "val_pearson"}
    shared = {key: actual.get(key) for key in expected}
    assert shared == pytest.approx(expected, rel=2e-5, abs=2e-6)
    if "lr" in expected:
        assert actual["lr"] == pytest.approx(expected["lr"], rel=1e-9, abs=0)


def assert_ended_as_unbroken(run):
    assert run_directories() == [run.directory]
    assert summary(run.directory)["status"] == "finished"

    logged = metrics(run.directory, "global_step")
    assert [line["global_step"] for line in logged] == [
        line["global_step"] for line in run.unbroken_metrics
    ]
    for actual, expected in zip(logged, run.unbroken_metrics, strict=True):
        assert_same_figures(actual, expected)

    exported = load_file(run.directory / "model/model.safetensors")
    torch.testing.assert_close(exported, load_file(run.unbroken_weights), atol=2e-6, rtol=0)


@pytest.mark.parametrize("name", STOPPED)
def test_the_same_command_resumes_to_the_result_of_the_release(name):
    run = restore(name)
    assert f"Resuming after step {run.stopped_after}" in command("train", *run.words)
    assert_ended_as_unbroken(run)


@pytest.mark.parametrize("name", slow_except(WITHOUT_DROPOUT, "9d2b548/lora_dpo"))
def test_a_run_resumes_to_the_same_result_in_another_layout(name):
    run = restore(name)
    command("train", *run.words, "parallel=tp2", "data.micro_batch_size=auto")
    assert_ended_as_unbroken(run)


@pytest.mark.parametrize("name", slow_except(STOPPED, "9d2b548/classifier", "068a2fe/no_recipe"))
def test_the_same_command_still_finds_a_run_that_todays_code_has_finished(name):
    run = restore(name)
    command("train", *run.words)
    model = files_in(run.directory / "model")

    assert "nothing to do" in command("train", *run.words)
    assert run_directories() == [run.directory]
    assert files_in(run.directory / "model") == model


@pytest.mark.parametrize("name", FINISHED)
def test_the_same_command_leaves_a_finished_run_alone(name):
    run = restore(name)
    model = files_in(run.directory / "model")
    logged = metrics(run.directory, "global_step")

    assert "nothing to do" in command("train", *run.words)
    assert run_directories() == [run.directory]
    assert files_in(run.directory / "model") == model
    assert metrics(run.directory, "global_step") == logged


@pytest.mark.parametrize("name", STOPPED + FINISHED)
def test_evaluating_the_directory_gives_the_scores_of_the_release(name):
    run = restore(name)
    assert_same_figures(evaluate(run.directory, *run.evaluate_with), run.scores)


@pytest.mark.parametrize(
    "name", slow_except(STOPPED + FINISHED, "9d2b548/classifier", "068a2fe/no_recipe")
)
def test_evaluating_with_the_words_that_trained_gives_the_scores_of_the_release(name):
    run = restore(name)
    assert_same_figures(evaluate(*run.words, *run.evaluate_with), run.scores)


@pytest.mark.parametrize("name", NAMES)
def test_an_export_computes_what_that_of_the_release_did(name):
    run = restore(name)
    command("export", run.directory, "exported")
    assert_rounding(probe_logits(load_model("exported"), run), run.logits)


@pytest.mark.parametrize("name", ["9d2b548/classifier", "068a2fe/classifier"])
def test_an_exported_classifier_is_complete(name):
    run = restore(name)
    command("export", run.directory, "exported")

    text = "ada spins red wool in leeds ."
    exported_tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    base_tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
    assert exported_tokenizer(text) == base_tokenizer(text)
    assert load_model("exported").config.id2label == {0: "billing", 1: "praise", 2: "repairs"}


@pytest.mark.parametrize("name", WITH_ADAPTER)
def test_an_exported_adapter_computes_in_peft_what_the_release_exported(name):
    run = restore(name)
    command("export", run.directory, "exported")
    assert_rounding(probe_logits(load_adapter("exported/adapter"), run), run.logits)


def test_a_run_whose_data_is_read_differently_today_goes_on_only_as_advised():
    """The release dropped this base's own LM head, and trained on the folder's README."""
    run = restore(MISREAD)
    refusal = command("train", *run.words, status=2)
    assert "reads it differently" in refusal

    advice = refusal.rpartition("all the same, add ")[2].split()
    output = command("train", *run.words, *advice, "exp_manager.explicit_log_dir=continued")
    assert "Resuming after step 2" in output
    assert "keeps its place in the epoch" in output
    assert "trained apart" in output

    # The run's rate is so low that the head stays near the embedding, with which the release
    # trained it.
    base = load_file("llama_with_own_head/model.safetensors")
    trained = load_file("continued/model/model.safetensors")
    torch.testing.assert_close(
        trained["lm_head.weight"], base["model.embed_tokens.weight"], atol=1e-4, rtol=0
    )
