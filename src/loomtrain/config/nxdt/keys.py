"""The rules for NxDT's keys, but for those that describe a model or the Neuron runtime."""

from typing import get_args

from loomtrain.config.nxdt.translation import Translation
from loomtrain.config.schema import Peft, Recomputed
from loomtrain.config.settings import members
from loomtrain.config.values import shown
from loomtrain.utils.notice import Notice

_ALIGNMENT = "model_alignment_strategy"

# NxDT finds some keys by their name alone, so users' files have them in any of these sections.
# Free-form mappings, such as a logger's arguments, are not among them. The last place wins.
_PLACES = (
    f"{_ALIGNMENT}.",
    "distributed_strategy.",
    "trainer.",
    "data.",
    "model.",
    "model.fusions.",
    "",
)

_WITHOUT_EFFECT = {
    "trainer": (
        "limit_test_batches",
        "logger",
        "enable_checkpointing",
        "enable_progress_bar",
        "enable_model_summary",
        "benchmark",
        "use_distributed_sampler",
        "replace_sampler_ddp",
    ),
    "exp_manager": (
        "log_local_rank_0_only",
        "save_xser",
        "load_xser",
        "save_bf16",
        "ckpt_ptl_version",
        "enable_recovery_time_instrumentation",
    ),
    "exp_manager.checkpoint_callback_params": (
        "save_last",
        "filename",
        "model_parallel_size",
        "use_master_weights_in_ckpt",
    ),
    "distributed_strategy": ("token_shuffle_group_size",),
    "data": (
        "index_mapping_dir",
        "skip_warmup",
        "num_workers",
        "dataloader_type",
        "validation_drop_last",
        "packing",
        "pad_samples_to_global_batch_size",
    ),
    "data.tokenizer": ("library", "delimiter", "sentencepiece_legacy", "use_fast"),
    "model": (
        "qkv_linear",
        "fuse_qkv",
        "use_cpu_initialization",
        "apply_query_key_layer_scaling",
        "persist_layer_norm",
    ),
    "model.optim": ("capturable",),
    "precision": (
        "master_weights",
        "fp32_grad_acc",
        "xla_use_bf16",
        "xla_downcast_bf16",
        "neuron_rt_stochastic_rounding_en",
        "fp32_grads_cc",
    ),
    f"{_ALIGNMENT}.dpo": ("precompute_ref_log_probs",),
    f"{_ALIGNMENT}.peft": (
        "lora_verbose",
        "save_lora_base",
        "merge_lora",
        "save_lora_config_adapter",
        "merge_sharded_lora",
        "load_lora_from_ckpt",
    ),
}
_STOCHASTIC_PRECISIONS = ("bf16SR", "mixed_precisionSR", "mixed_precision_SR")
_TIME_UNITS = ("days", "hours", "minutes", "seconds")


def refuse_missing_features(translation: Translation) -> None:
    translation.accept_only("data.data_impl", "mmap", "an index format other than mmap")
    translation.accept_only("data.prompt_name", None, "promptsource templates")
    translation.accept_only(
        "trainer.accumulate_grad_batches", 1, "accumulation apart from data.global_batch_size"
    )
    translation.accept_only("trainer.gradient_clip_algorithm", "norm", "clipping by value")
    if translation.get("model.optim.name") in ("novograd", "adafactor"):
        translation.accept_only(
            "model.optim.name", "adamw", "an optimizer that needs whole tensors"
        )


def move_keys_to_their_sections(translation: Translation) -> None:
    """Move the keys that NxDT finds by their name alone to where our schema has them."""
    _gather(translation, "context_parallel_size", into="distributed_strategy")
    for place in _PLACES:
        translation.drop(f"{place}ring_attention")

    for name in ("dpo", "orpo", "peft"):
        _gather(translation, name, into=_ALIGNMENT)
    for member in members(Peft):
        _gather(translation, member.name, into=f"{_ALIGNMENT}.peft")
    for method in ("dpo", "orpo"):
        if translation.get(f"{_ALIGNMENT}.{method}") is not None:
            _gather(translation, "max_prompt_length", into=f"{_ALIGNMENT}.{method}")


def _gather(translation: Translation, name: str, into: str) -> None:
    for place in _PLACES:
        translation.move(place + name, f"{into}.{name}")


def translate_alignment(translation: Translation) -> None:
    translation.accept_only(
        f"{_ALIGNMENT}.dpo.loss_type", "sigmoid", "a DPO loss other than sigmoid"
    )
    asks_for_sft = translation.take("data.use_sft_style_data_module")
    if asks_for_sft and not translation.get(_ALIGNMENT):
        translation.put(f"{_ALIGNMENT}.sft.packing", translation.take("data.packing", False))


def translate_tokenizer(translation: Translation) -> None:
    model = translation.take("data.tokenizer.model")
    if model:
        translation.put("data.tokenizer.type", model)
    elif translation.get("data.tokenizer.type") == "GPT2BPETokenizer":
        has_own_files = translation.get("data.tokenizer.vocab_file")
        translation.put("data.tokenizer.type", None if has_own_files else "openai-community/gpt2")


def translate_precision(translation: Translation) -> None:
    written = translation.get("precision.type")
    if written == "manual":
        _translate_manual_precision(translation)
    elif written == "autocast":
        translation.put("precision.type", "mixed_precision")
    elif written in _STOCHASTIC_PRECISIONS:
        translation.put("precision.type", "mixed_precision")
        translation.notices.append(_no_stochastic_rounding(written))


def _translate_manual_precision(translation: Translation) -> None:
    use_bf16 = str(translation.take("precision.xla_use_bf16")) == "1"
    downcast_bf16 = str(translation.take("precision.xla_downcast_bf16")) == "1"
    master_weights = translation.take("precision.master_weights")
    fp32_gradients = translation.take("precision.fp32_grad_acc")
    if not use_bf16 and not downcast_bf16:
        translation.put("precision.type", "fp32")
        return
    translation.put("precision.type", "mixed_precision")
    if not master_weights or not fp32_gradients:
        translation.notices.append(_no_stochastic_rounding("manual"))


def _no_stochastic_rounding(precision: str) -> Notice:
    return Notice(
        "no-stochastic-rounding",
        f"precision.type={precision} has no stochastic rounding here: it keeps fp32 master "
        "weights.",
    )


def translate_training(translation: Translation) -> None:
    schedule_steps = translation.take("model.optim.sched.max_steps")
    if schedule_steps not in (None, translation.get("trainer.max_steps")):
        translation.ignored.append("model.optim.sched.max_steps")
    _drop_unknown_recomputed_parts(translation)
    _translate_timedelta(translation, "trainer.max_time")
    _translate_timedelta(translation, "exp_manager.checkpoint_callback_params.train_time_interval")
    _translate_logger(translation, "wandb", "WandbLogger")
    _translate_logger(translation, "mlflow", "MLFlowLogger")


def _drop_unknown_recomputed_parts(translation: Translation) -> None:
    """NxDT takes the name of any class of its models there."""
    key = "model.activations_checkpoint_recompute"
    parts = translation.get(key)
    if not isinstance(parts, list):
        return
    known = get_args(Recomputed)
    translation.put(key, [part for part in parts if part in known])
    translation.ignored += [f"{part} in {key}" for part in parts if part not in known]


def _translate_timedelta(translation: Translation, key: str) -> None:
    """Turn the arguments of a `timedelta`, as NeMo takes them, into DD:HH:MM:SS."""
    arguments = translation.get(key)
    if isinstance(arguments, dict) and arguments.keys() <= {*_TIME_UNITS, "_target_"}:
        translation.put(key, ":".join(str(arguments.get(unit, 0)) for unit in _TIME_UNITS))


def _translate_logger(translation: Translation, name: str, class_name: str) -> None:
    """Turn a logger's switch and arguments into an entry of `trainer.loggers`."""
    key = f"exp_manager.{name}_logger_kwargs"
    if not translation.take(f"exp_manager.create_{name}_logger"):
        translation.drop(key)
        return
    arguments = translation.take(key) or {}
    if not isinstance(arguments, dict):
        translation.problems[key] = f"{key}={shown(arguments)} is not allowed. Give a mapping."
        return
    loggers = translation.get("trainer.loggers") or []
    if isinstance(loggers, list):  # anything else is refused when it is parsed
        entry = {"_target_": f"pytorch_lightning.loggers.{class_name}", **arguments}
        translation.put("trainer.loggers", [*loggers, entry])


def drop_keys_without_effect(translation: Translation) -> None:
    for section, names in _WITHOUT_EFFECT.items():
        for name in names:
            translation.drop(f"{section}.{name}", is_machinery=True)
    translation.drop("hydra")
    if translation.get("model.fusions") == {}:  # the other rules have taken all of its keys
        translation.take("model.fusions")
