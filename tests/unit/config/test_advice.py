"""The advice in the config's messages, tested by following it."""

import re
from pathlib import Path

import pytest

from loomtrain import UserError, load_config
from loomtrain.config.advice import fix_for_key
from loomtrain.config.settings import SETTINGS
from loomtrain.config.values import shown, value_of
from loomtrain.resolve.load import load_checked
from loomtrain.resolve.validate import problems_of
from loomtrain.resolve.validate_layout import PP, TP

MONITOR = "exp_manager.checkpoint_callback_params.monitor=val_loss"


def refusal(*overrides, ranks=None, name="quickstart"):
    with pytest.raises(UserError) as caught:
        load_checked(name, overrides, lambda config: problems_of(config, ranks))
    return str(caught.value)


@pytest.mark.parametrize(
    ("override", "meant"),
    [
        ("dpo.beta=0.3", "model_alignment_strategy.dpo.kl_beta"),
        ("orpo.kl_beta=0.3", "model_alignment_strategy.orpo.beta"),
        ("peft.dropout=0.3", "model_alignment_strategy.peft.lora_dropout"),
        ("peft.r=4", "model_alignment_strategy.peft.lora_rank"),
        ("sft.packing=true", "model_alignment_strategy.sft.packing"),
        ("optim.name=sgd", "model.optim.name"),
        ("learning_rate=0.3", "model.optim.lr"),
        ("data.vocab_size=400", "data.tokenizer.vocab_size"),
        ("trainer.precision=fp32", "precision.type"),
        ("traner.max-steps=7", "trainer.max_steps"),
    ],
)
def test_a_suggested_key_does_what_the_user_meant(override, meant):
    assert refusal(override).endswith(f"Did you mean {meant}?")
    value = override.partition("=")[2]
    assert shown(value_of(load_config(overrides=[f"{meant}={value}"]), meant)) == value


def test_a_slip_in_any_key_leads_back_to_it():
    for key in SETTINGS:
        assert fix_for_key(key + key[-1], 1) == f"Did you mean {key}?"


@pytest.mark.parametrize(
    "override",
    [
        "trainer.min_steps=1",
        "trainer.min_epochs=1",
        "trainer.limit_train_batches=1",
        "data.test_dir=x",
        "trainer.accelerator=gpu",
        "precision.type=fp16",
        "parallel=tp4",
        "model=llama3_1b",
    ],
)
def test_a_name_that_means_something_else_is_not_suggested(override):
    assert "Use one of: " in refusal(override)


@pytest.mark.parametrize(
    ("kept", "wrong", "advice"),
    [
        ("", "model.optim.sched.name=cosine", "CosineAnnealing"),
        ("", "model.optim.name=AdamW", "adamw"),
        ("", "task=sft", "task=causal_lm model_alignment_strategy.sft={}"),
        ("", "data=hub:a/b:train", "data.train_dir=hub:a/b:train"),
        ("", "model.optim.betas=0.9,0.95", "[0.9,0.95]"),
        ("model.optim.sched.warmup_ratio=0.1", "", "model.optim.sched.warmup_steps=0"),
        (MONITOR, "", "data.val_fraction=0.05"),
        (
            f"{MONITOR} data.val_dir=x trainer.limit_val_batches=0",
            "",
            "trainer.limit_val_batches=1.0",
        ),
        (f"{MONITOR} data.data_prefix=[a] data.splits_string=1", "", "data.splits_string=969,30,1"),
        ("", "trainer.val_check_interval=20.0", "20"),
        ("", "task=masked_lm", "task=classification"),
    ],
)
def test_following_a_refusal_gives_a_config_that_loads(kept, wrong, advice):
    assert advice in refusal(*kept.split(), *wrong.split())
    if "=" not in advice:  # it is a value for the key that was wrong
        key, _, _ = wrong.partition("=")
        advice = f"{key}={advice}"
    load_config(overrides=[*kept.split(), *advice.split()])


def test_every_suggested_layout_loads():
    given = [
        f"{PP}=4",
        "distributed_strategy.virtual_pipeline_model_parallel_size=2",
        "data.micro_batch_size=8",
        "model.pipeline_cuts=[0,1,2,3,4,5,6]",
    ]
    layouts = re.findall(rf": ({TP}=.*)", refusal(*given, ranks=4))
    assert len(layouts) == 3
    for layout in layouts:
        load_checked("quickstart", [*given, *layout.split()], lambda config: problems_of(config, 4))


def advice_after(marker, refused):
    _, found, advice = refused.rpartition(marker)
    assert found, refused
    return advice


def test_a_runs_directory_as_the_model_leads_to_its_model():
    Path("run/model").mkdir(parents=True)
    Path("run/model/config.json").write_text('{"model_type": "llama"}')
    advice = advice_after("Use ", refusal("model.pretrained=run"))
    assert load_config(overrides=[advice]).model.pretrained == str(Path("run/model").absolute())


def test_a_runs_directory_as_the_config_leads_to_its_config():
    Path("run").mkdir()
    Path("run/config.yaml").write_text("defaults: [quickstart, _self_]\nseed: 3")
    assert load_config(advice_after("such as ", refusal(name="run"))).seed == 3


def test_a_key_with_dots_in_a_file_leads_to_its_nested_form():
    defaults = "defaults: [quickstart, _self_]\n"
    Path("a.yaml").write_text(defaults + "model.optim.lr: 0.5")
    Path("a.yaml").write_text(defaults + advice_after("nest it: ", refusal(name="a")))
    assert load_config("a").model.optim.lr == 0.5


def test_a_group_that_the_file_does_not_list_leads_to_adding_it():
    Path("a.yaml").write_text("defaults: [quickstart, _self_]")
    Path("site").mkdir()
    Path("site/big.yaml").write_text("# @package _global_\nseed: 3")
    advice = advice_after(" use ", refusal("site=big", name="a"))
    assert load_config("a", [advice]).seed == 3


def test_removing_a_misspelt_key_leads_to_the_right_one():
    assert refusal("~trainer.max_stepz").endswith("Did you mean trainer.max_steps?")


def test_fine_tuning_an_encoder_is_not_sent_round_in_a_circle():
    said = refusal("~model.model_config", "model.model_config={model_type:bert}", "dpo={}")
    assert "needs a model that generates text" in said
    assert "task=" not in said


@pytest.mark.parametrize("override", ["model_alignment_strategy.grpo={}", "ppo.beta=0.1"])
def test_a_method_that_we_lack_is_not_taken_for_a_slip(override):
    assert re.search(r"loomtrain has no (GRPO|PPO)\. Its methods are .*dpo", refusal(override))
