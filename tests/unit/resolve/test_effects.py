"""No setting is ignored in silence: each has an effect, or is named at start-up.

Where it can, a test changes a key, and compares what the notice says with what really happens.
"""

import ast
import re
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import torch
import transformers
from helpers.machines import TRN2
from helpers.one_device import inputs_of, run_of
from helpers.optimizers import stand_in_bucket, update
from helpers.small_config import keys_without_effect
from helpers.zoo import write_rows

import loomtrain
from loomtrain import UserError, load_config
from loomtrain.config import schema
from loomtrain.config.compose import CONF
from loomtrain.config.conditions import When
from loomtrain.config.origin import Origin
from loomtrain.config.parse import with_values
from loomtrain.config.settings import SETTINGS
from loomtrain.optim.lr_schedules import learning_rate
from loomtrain.optim.optimizers import create_optimizer
from loomtrain.resolve.effects import ignored_keys

ALIGNMENT = "model_alignment_strategy"
PEFT = f"{ALIGNMENT}.peft"
KEEP = "exp_manager.checkpoint_callback_params"


def named(name, *overrides):
    return keys_without_effect(load_config(name, overrides))


def test_a_setting_cannot_be_declared_without_its_condition():
    with pytest.raises(TypeError):
        schema.setting(1, "A new key.")
    assert [key for key, setting in SETTINGS.items() if not setting.rules.conditions] == []


def attributes_read_by_the_program():
    """Return the names that follow a dot in any file that does more than check or store them."""
    package = Path(loomtrain.__file__).parent
    names = set()
    for path in package.rglob("*.py"):
        only_checks = path.stem.startswith("validate") or path.stem in ("conditions", "defaults")
        if path.is_relative_to(package / "config") and path.parent.name != "schema":
            continue
        if path.parent.name == "resolve" and only_checks:
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                names.add(node.attr)
    return names


def test_every_setting_is_read_unless_it_says_that_it_never_has_an_effect():
    attributes = attributes_read_by_the_program()
    unread = set()
    for key, setting in SETTINGS.items():
        is_read_by_key = setting.rules.hf is not None  # it replaces a key of config.json
        if key.rpartition(".")[2] not in attributes and not is_read_by_key:
            unread.add(key)
    never = {key for key, setting in SETTINGS.items() if When.NEVER in setting.rules.conditions}
    assert unread == never


# The keys that decide what is trained, each with a value that no run below starts from.
TRAINING_VALUES = {
    "seed": 7,
    "trainer.gradient_clip_val": 0.01,
    "data.global_batch_size": 3,
    "data.seq_length": 8,
    "data.shuffle": "false",
    "data.mask_probability": 0.5,
    "data.scale_targets": "false",
    "data.splits_string": "1,1",
    "data.no_seqlen_plus_one_input_tokens": "true",
    "model.weight_init_only": "true",
    "model.encoder_seq_length": 8,
    "model.make_vocab_size_divisible_by": 100,
    "model.rope_theta": 5,
    "model.dropout": 0.5,
    "model.do_layer_norm_weight_decay": "true",
    f"{PEFT}.lora_rank": 2,
    f"{PEFT}.lora_alpha": 2,
    f"{PEFT}.lora_dropout": 0.5,
    f"{PEFT}.lora_bias": "all",
    f"{PEFT}.target_modules": "[q_proj]",
    f"{PEFT}.modules_to_save": "[lm_head]",
}


def losses_of(path, overrides):
    run = run_of(path, "data.global_batch_size=4", "data.val_dir=null", *overrides)
    losses = []
    for step in range(3):
        stats = run.train_step.run(run.training_batch(step), step, learning_rate=0.01)
        losses.append(float(stats.loss))
    return losses


@pytest.mark.parametrize(
    ("model", "from_seed", "with_lora"),
    [("llama", True, False), ("llama", False, True), ("roberta_masked", False, False)],
    ids=["new", "lora", "masked"],
)
def test_a_key_of_training_is_named_exactly_when_it_changes_no_loss(
    zoo, model, from_seed, with_lora
):
    path = zoo.config(model)
    base = ["data.shuffle=true"]  # so that the seed matters
    if from_seed:
        base += zoo.from_seed(model)
    if with_lora:
        base.append(f"{PEFT}={{}}")
    unchanged = losses_of(path, base)

    wrong = []
    for key, value in TRAINING_VALUES.items():
        if key.startswith(PEFT) and not with_lora:
            continue
        overrides = [*base, f"{key}={value}"]
        has_no_effect = losses_of(path, overrides) == unchanged
        if has_no_effect != (key in named(path, *overrides)):
            wrong.append(key)
    assert wrong == []


TEMPLATE = "{% for m in messages %}{{ m.content }} {{ end | default('w9') }} {% endfor %}"
DATA_VALUES = {
    "data.tokenizer.vocab_size": "300",
    "data.val_fraction": "0.25",
    "data.dev_choose_samples": "3",
    "data.text_column": "other",
    "data.text_pair_column": "other",
    "data.label_column": "other",
    "data.label_names": "[bad,good]",
    "data.label_delimiter": "/",
    "data.column_names": "[label,text,other]",
    "data.delimiter": ";",
    "data.quoting": "false",
    "data.prompt_form": "plain",
    "data.chat_template": TEMPLATE.replace("w9", "w8"),
    "data.chat_template_kwargs": "{end:w7}",
    "data.always_add_bos": "true",
    "data.split_special_tokens": "true",
    "data.split_long_rows": "false",
    "data.eod_mask_loss": "true",
    "data.reset_position_ids": "true",
    "data.reset_attention_mask": "true",
}
# Each has a value, and the task and the row for which it matters.
KEYS_OF_ONE_TASK = {
    "data.decimal_mark": ("comma", "regression", lambda n: {"text": f"w{n}", "label": f"{n},5"}),
    "data.merge_numeric_labels": (
        "true",
        "classification",
        lambda n: {"text": f"w{n}", "label": ("1", "1.0", "2")[n % 3]},
    ),
    "data.spaces_begin_words": (
        "false",
        "token_classification",
        lambda n: {"tokens": [f"w{n}", "w1"], "tags": ["O", "B-PER"]},
    ),
}


@pytest.mark.parametrize("key", KEYS_OF_ONE_TASK)
def test_a_key_of_one_task_is_named_for_another_and_not_for_its_own(zoo, key):
    value, task, row = KEYS_OF_ONE_TASK[key]
    write_rows(Path("own.jsonl"), [row(number) for number in range(12)])

    def is_named(*overrides):
        spec = inputs_of(zoo.config("llama"), "data.val_dir=null", f"{key}={value}", *overrides)
        notices = (*spec.config.notices, *spec.notices)
        return any(key in notice.text for notice in notices if notice.code.startswith("no-effect"))

    assert is_named(*write_data("text"))
    assert not is_named(f"task={task}", "data.train_dir=own.jsonl")


def test_every_key_that_depends_on_the_data_has_a_value_to_try():
    keys = {
        key for key, setting in SETTINGS.items() if When.DATA_USES_IT in setting.rules.conditions
    }
    change_no_training_example = {"data.class_weights", "data.score_trained_rows"}
    need_other_data = {"data.head_ignores_case", "data.read_numpy_lists"}
    assert keys == {*DATA_VALUES, *KEYS_OF_ONE_TASK, *change_no_training_example, *need_other_data}


def write_data(kind):
    """Write twelve rows of a kind, and return the overrides that train on them."""
    texts = [f"w{number} [MASK] w2, w3" for number in range(12)]
    if kind == "tokens":
        return ["data.seq_length=8"]
    if kind == "text":
        Path("a.txt").write_text("\n".join(texts))
        return ["data.train_dir=a.txt", "data.seq_length=4"]
    if kind == "classes":
        lines = [f'"{text}",{number % 2},{number % 3}\n' for number, text in enumerate(texts)]
        Path("a.csv").write_text("text,label,other\n" + "".join(lines))
        return ["data.train_dir=a.csv", "task=classification"]

    if kind == "instructions":
        rows = [{"instruction": text, "output": "w5"} for text in texts]
    else:
        answer = {"role": "assistant", "content": "w5"}
        rows = [{"messages": [{"role": "user", "content": text}, answer]} for text in texts]
    write_rows(Path("a.jsonl"), rows)
    return ["data.train_dir=a.jsonl", f"{ALIGNMENT}.sft={{}}"]


def examples_of(spec):
    rows = spec.data.train
    examples = []
    for index in range(len(rows)):
        for sequence in spec.objective.sequences(rows[index], (0, 0, index)):
            examples.append((sequence.tokens.tolist(), sequence.labels.tolist()))
    return examples, spec.architecture.labels


def data_keys_named_by(spec):
    keys = []
    for notice in (*spec.config.notices, *spec.notices):
        if notice.code in ("no-effect", "no-effect-on-data", "one-document"):
            keys += [key for key in DATA_VALUES if re.search(rf"{key}\b", notice.text)]
    return keys


@pytest.mark.parametrize("kind", ["text", "tokens", "classes", "instructions", "messages"])
def test_a_key_about_data_is_named_exactly_when_it_changes_no_example(zoo, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        zoo.folder("llama"), bos_token="w60", eos_token="w61"
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("tokenizer")
    base = [zoo.config("llama"), "data.val_dir=null", "data.tokenizer.type=tokenizer"]
    base += write_data(kind)
    unchanged = inputs_of(*base)
    assert data_keys_named_by(unchanged) == []

    for key, value in DATA_VALUES.items():
        try:
            changed = inputs_of(*base, f"{key}={value}")
        except UserError:
            continue  # a refusal is no silence
        has_no_effect = examples_of(changed) == examples_of(unchanged)
        assert data_keys_named_by(changed) == ([key] if has_no_effect else []), key


OPTIMIZER_VALUES = {
    "model.optim.lr": 0.25,
    "model.optim.weight_decay": 0.25,
    "model.optim.betas": [0.5, 0.25],
    "model.optim.eps": 0.25,
    "model.optim.momentum": 0.25,
    "model.optim.sched.warmup_steps": 2,
    "model.optim.sched.warmup_ratio": 0.25,
    "model.optim.sched.constant_steps": 2,
    "model.optim.sched.decay_steps": 2,
    "model.optim.sched.d_model": 2,
    "model.optim.sched.min_lr": 0.25,
}
OPTIMIZERS = [name for name in get_args(schema.Optimizer) if name != "fused_adam"]  # it needs CUDA


def test_every_key_of_an_optimizer_has_a_value_to_try():
    keys = {key for key in SETTINGS if key.startswith("model.optim.")}
    assert keys == {*OPTIMIZER_VALUES, "model.optim.name", "model.optim.sched.name"}


def weights_and_rates(config):
    optim = config.model.optim
    weight = torch.ones(3)
    bucket = stand_in_bucket(weight)
    optimizer = create_optimizer(optim, [bucket])
    for step in range(3):
        update(optimizer, bucket, torch.tensor([1.0, -2.0, 3.0]) * (1 + step), optim.lr)
    return weight.tolist(), [learning_rate(optim, step, 10, 64) for step in range(11)]


@pytest.mark.parametrize(
    "choice",
    [f"model.optim.name={name}" for name in OPTIMIZERS]
    + [f"model.optim.sched.name={name}" for name in get_args(schema.Schedule)],
)
def test_a_key_of_an_optimizer_is_named_exactly_when_it_changes_nothing(choice):
    overrides = ["model=tiny_llama", "model.optim={lr:0.5,sched:{name:constant}}", choice]
    config = replace(load_config({}, overrides), origin=Origin())
    for key, value in OPTIMIZER_VALUES.items():
        changed = with_values(config, {key: value})
        has_no_effect = weights_and_rates(changed) == weights_and_rates(config)
        assert has_no_effect == (key in ignored_keys(changed)), key


NO_CHECKPOINTS = "exp_manager.create_checkpoint_callback=false"
NO_DATA = "data.val_fraction=0"
BERT = "~model.model_config model.model_config={model_type:bert} task=masked_lm"
OTHER = "~model.model_config model.model_config.model_type="


@pytest.mark.parametrize(
    ("override", "heeded_with", "ignored_with"),
    [
        ("trainer.val_check_interval=5", "data.val_dir=x", NO_DATA),
        (
            "trainer.validate_first=true",
            "data.val_fraction=0.1",
            "data.val_fraction=0.1 trainer.limit_val_batches=0",
        ),
        ("trainer.limit_val_batches=1", "data.val_dir=x", NO_DATA),
        ("data.val_dir=x", "", "trainer.limit_val_batches=0"),
        ("trainer.max_restarts=1", "", "launcher=ray"),
        (
            "exp_manager.async_checkpointing=true",
            "",
            f"{KEEP}.every_n_train_steps=0 {KEEP}.train_time_interval=null",
        ),
        ("trainer.node_timeout=9", "trainer.num_nodes=2", "trainer.num_nodes=1"),
        ("launcher.max_failures=1", "launcher=ray", ""),
        ("trainer.deterministic=true", "trainer.accelerator=hpu", "trainer.accelerator=neuron"),
        ("trainer.deterministic=true", "trainer.accelerator=cuda", "trainer.accelerator=tpu"),
        ("trainer.deterministic=true", "", "trainer.accelerator=xla"),
        ("trainer.profile_steps=[600,601]", "trainer.max_steps=700", ""),
        ("compile.cpu_attention=false", "", "trainer.accelerator=cuda"),
        ("compiler_cache_url=x", "", "compile.enabled=false"),
        (f"{PEFT}.lora_dropout=0.1", "", "model.dropout=0"),
        (f"{PEFT}.lora_bias=all", BERT, ""),
        ("precision.parallel_layers_reduce_dtype=fp32", "parallel=tp2", ""),
        (f"{KEEP}.mode=min", "", f"{KEEP}.save_top_k=-1"),
        (f"{KEEP}.save_top_k=3", "", NO_CHECKPOINTS),
        ("exp_manager.checkpoint_dir=x", "", NO_CHECKPOINTS),
        ("exp_manager.exp_dir=x", "", "exp_manager.explicit_log_dir=y"),
        ("name=x", "", "exp_manager.name=y"),
        ("data.reset_position_ids=true", "data.train_dir=null data.data_prefix=[a]", ""),
        ("distributed_strategy.zero_stage=3", "", "distributed_strategy.zero1=false"),
        (f"{KEEP}.mode=min", f"data.val_dir=x {NO_CHECKPOINTS}", NO_CHECKPOINTS),
        ("distributed_strategy.virtual_pipeline_model_parallel_size=2", "parallel=auto", ""),
        ("data.mask_probability=0.3", BERT, ""),
        ("model.rope_theta=5", "", BERT),
        ("model.rope_theta=5", OTHER + "gpt_neox", OTHER + "gpt2"),
        ("model.sliding_window_size=5", OTHER + "mixtral", OTHER + "qwen2"),
        ("model.moe.router_aux_loss_coef=1", "model=mixtral_8x7b", OTHER + "mixtral"),
        ("model.encoder_seq_length=64", "data.seq_length=null", ""),
        ("model.do_layer_norm_weight_decay=true", "", "model.optim.weight_decay=0"),
        ("model.make_vocab_size_divisible_by=8", "", "model.vocab_size=4096"),
        ("exp_manager.wandb_logger_kwargs={name:a}", "exp_manager.create_wandb_logger=true", ""),
    ],
)
def test_a_key_is_named_only_where_it_has_no_effect(override, heeded_with, ignored_with):
    key, _, _ = override.partition("=")
    assert key not in named("quickstart", *heeded_with.split(), override)
    assert key in named("quickstart", *ignored_with.split(), override)


DEVICE_KEYS = (
    "trainer.accelerator=auto",
    "compile.cpu_attention=false",
    "trainer.deterministic=true",
)


def test_a_gpu_is_told_from_the_machine(machine, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    machine({"dev/nvidia0": ""}, {})
    assert named("quickstart", *DEVICE_KEYS) == ["compile.cpu_attention"]


def test_trainium_is_told_from_the_machine(machine):
    machine(TRN2, {"torch-neuronx": "2.9.0"})
    assert named("quickstart", *DEVICE_KEYS, "neuron={lnc:2,lcn:2}") == [
        "neuron.lcn",
        "trainer.deterministic",
        "compile.cpu_attention",
    ]


@pytest.mark.parametrize("recipe", sorted(path.stem for path in CONF.glob("*.yaml")))
def test_our_recipes_start_quietly(recipe):
    overrides = []
    if not recipe.startswith("hf_") and recipe not in ("quickstart", "cooldown"):
        model_type = "bert" if "bert" in recipe else "llama"
        Path("model").mkdir()
        Path("model/config.json").write_text(f'{{"model_type": "{model_type}"}}')
        overrides.append("model.pretrained=model")  # in place of one on the Hub
    assert load_config(recipe, overrides).notices == ()
