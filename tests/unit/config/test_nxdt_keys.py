"""NxDT's keys and values, turned into ours."""

import copy
from pathlib import Path

import pytest
from helpers.small_config import keys_without_effect, load, refusal

from loomtrain.config import Config
from loomtrain.config.nxdt import Translation, translate
from loomtrain.config.values import to_plain, value_of

ALIGNMENT = "model_alignment_strategy"


def test_a_config_without_nxdts_keys_passes_unchanged():
    values = to_plain(Config())
    translation = translate(copy.deepcopy(values), pretrained_has_config=False)
    assert translation == Translation(values, implied={"neuron"})


@pytest.mark.parametrize(
    ("written", "key", "value"),
    [
        ("context_parallel_size=2", "distributed_strategy.context_parallel_size", 2),
        ("data.context_parallel_size=2", "distributed_strategy.context_parallel_size", 2),
        ("model.orpo={beta:0.5}", f"{ALIGNMENT}.orpo.beta", 0.5),
        ("dpo={} data.max_prompt_length=7", f"{ALIGNMENT}.dpo.max_prompt_length", 7),
        ("model.lora_rank=3", f"{ALIGNMENT}.peft.lora_rank", 3),
        (f"{ALIGNMENT}.lora_rank=3", f"{ALIGNMENT}.peft.lora_rank", 3),
        ("data.use_sft_style_data_module=true data.packing=true", f"{ALIGNMENT}.sft.packing", True),
        ("data.tokenizer.model=a/b", "data.tokenizer.type", "a/b"),
        ("data.tokenizer.type=GPT2BPETokenizer", "data.tokenizer.type", "openai-community/gpt2"),
        ("trainer.max_time={hours:2}", "trainer.max_time", "0:2:0:0"),
        ("trainer.lnc=2 model.fusions.softmax=true", "neuron", {"lnc": 2, "softmax": True}),
        ("precision.type=autocast", "precision.type", "mixed_precision"),
        ("precision.type=bf16SR", "precision.type", "mixed_precision"),
        ("precision.type=manual precision.xla_use_bf16=1", "precision.type", "mixed_precision"),
        ("precision.type=manual precision.xla_use_bf16=0", "precision.type", "fp32"),
        ("model_source=hf", "data.shuffle", False),
        (f"model_source=hf {ALIGNMENT}.sft={{}}", "data.shuffle", True),
        (f"model_source=hf {ALIGNMENT}.sft={{}}", "data.always_add_bos", True),
    ],
)
def test_nxdts_spelling_sets_our_key(written, key, value):
    assert value_of(load("", *written.split()), key) == value


def test_a_loggers_arguments_are_not_taken_for_settings():
    config = load(
        "",
        "exp_manager.create_wandb_logger=true",
        "exp_manager.wandb_logger_kwargs={project:x,config:{lora_rank:8}}",
    )
    assert config.model_alignment_strategy.peft is None
    [logger] = config.trainer.loggers
    assert logger == {
        "_target_": "pytorch_lightning.loggers.WandbLogger",
        "project": "x",
        "config": {"lora_rank": 8},
    }


def test_the_names_of_validation_sets_are_not_taken_for_settings():
    config = load("data: {val_dir: {dpo: a.txt}}")
    assert config.data.val_dir == {"dpo": str(Path("a.txt").absolute())}


def test_a_key_at_a_path_that_is_not_known_is_refused():
    assert refusal("", "model.optim.lora_rank=8").endswith(f"{ALIGNMENT}.peft.lora_rank?")


@pytest.mark.parametrize(
    ("written", "named"),
    [
        ("trainer.lnc=2", "trainer.lnc"),
        ("model.fusions.ring_attention=true", "model.fusions.ring_attention"),
        ("exp_manager.save_xser=true", "exp_manager.save_xser"),
        ("model.optim.sched.max_steps=7", "model.optim.sched.max_steps"),
        ("distributed_strategy.sequence_parallel=false", "distributed_strategy.sequence_parallel"),
        ("distributed_strategy.kv_replicator=4", "distributed_strategy.kv_replicator"),
    ],
)
def test_a_key_that_only_nxdt_needs_is_accepted_in_any_file(written, named):
    assert keys_without_effect(load("trainer: {accelerator: cpu}", written)) == [named]


def test_an_unknown_part_is_left_out_of_those_to_recompute():
    key = "model.activations_checkpoint_recompute"
    config = load(
        "", "model.activations_checkpoint_granularity=selective", f"{key}=[LlamaMLP,Unknown]"
    )
    assert config.model.activations_checkpoint_recompute == ("LlamaMLP",)
    assert keys_without_effect(config) == [f"Unknown in {key}"]


@pytest.mark.parametrize(
    ("precision", "codes"),
    [
        ("{type: bf16SR}", ["no-stochastic-rounding"]),
        ("{type: autocast}", []),
        ("{type: manual, xla_downcast_bf16: '1'}", ["no-stochastic-rounding"]),
        ("{type: manual, xla_use_bf16: '1', master_weights: true, fp32_grad_acc: true}", []),
    ],
)
def test_the_user_is_told_where_nxdt_would_round_stochastically(precision, codes):
    config = load(f"precision: {precision}")
    assert [notice.code for notice in config.notices] == codes


@pytest.mark.parametrize(
    "written",
    [
        "data.data_impl=lazy",
        "data.prompt_name=summary",
        "trainer.accumulate_grad_batches=2",
        "trainer.gradient_clip_algorithm=value",
        "model.optim.name=adafactor",
        f"{ALIGNMENT}.dpo.loss_type=hinge",
    ],
)
def test_a_feature_that_we_lack_is_refused_with_a_fix_that_works(written):
    problem, _, fix = refusal("", written).rpartition("Use ")
    assert f"{written} asks for" in problem
    load("", written, fix)


def test_the_keys_of_nxdts_machinery_do_not_bury_those_that_matter():
    machinery = "exp_manager: {save_xser: true}\ncompiler_flags: -O1\ntrainer: {accelerator: cpu}"
    config = load(f"model_source: hf\n{machinery}", "model.weight_init_only=true")
    assert keys_without_effect(config) == ["model.weight_init_only"]
    [notice] = [notice for notice in config.notices if notice.code == "only-for-nxdt"]
    assert notice.text.splitlines()[1:] == ["  compiler_flags", "  exp_manager.save_xser"]
