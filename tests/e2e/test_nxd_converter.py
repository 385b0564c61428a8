"""Folders of NxD's converter, which lays attention out otherwise than NxDT's models do."""

from pathlib import Path

import pytest
import torch
from helpers.nxdt_shards import cut
from helpers.one_device import inputs_of
from helpers.oracle import assert_identical
from helpers.processes import command
from helpers.zoo import load
from transformers import AutoConfig, AutoModelForCausalLM

from loomtrain import UserError
from loomtrain.errors import MISTAKE

TILED = {"tp": 4, "qkv": "fused_linear", "copies": 2}
# The number of key/value heads, how the converter lays them out, and what the user then says.
AMBIGUOUS = {
    "for trn2": (2, TILED | {"hardware": "trn2 converter"}, "converter_trn2"),
    "for trn1": (2, TILED | {"hardware": "trn1"}, "converter_trn1"),
    "megatron": (8, {"tp": 2, "qkv": "megatron", "by_head": False}, "converter_trn1"),
    "megatron, grouped": (4, {"tp": 2, "qkv": "megatron", "by_head": False}, "converter_trn2"),
    "megatron, weights alone": (8, {"tp": 2, "qkv": "megatron"}, "training"),
}
EXPORT = ("export", "converted", "out", "--config", "config.json")


def write_folder(zoo, kv_heads, arrangement):
    config = AutoConfig.from_pretrained(
        zoo.folder("llama"), num_attention_heads=8, num_key_value_heads=kv_heads
    )
    config.to_json_file("config.json")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    cut(model, Path("converted"), **arrangement, trained=False)
    return model


@pytest.mark.parametrize("case", ["for trn2", "megatron", "megatron, grouped"])
def test_a_folder_that_can_be_read_in_two_ways_is_refused(zoo, case):
    kv_heads, arrangement, writer = AMBIGUOUS[case]
    write_folder(zoo, kv_heads, arrangement)
    output = command(*EXPORT, status=MISTAKE)
    assert "--nxdt-written-by" in output
    assert writer in output
    assert not Path("out").exists()


@pytest.mark.parametrize(("kv_heads", "arrangement", "writer"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_told_who_wrote_the_folder_it_gives_the_original_model(zoo, kv_heads, arrangement, writer):
    model = write_folder(zoo, kv_heads, arrangement)
    command(*EXPORT, f"--nxdt-written-by={writer}")
    assert_identical(load("llama", "out").state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("kv_heads", "arrangement"),
    [
        (2, {"tp": 2, "qkv": "fused_linear"}),
        (2, {"tp": 2, "qkv": "megatron", "by_head": False}),  # one head on each rank
        (2, {"tp": 2, "qkv": "megatron_fused", "by_head": False}),  # which no model of NxDT has
    ],
    ids=str,
)
def test_a_folder_that_can_be_read_in_one_way_needs_no_telling(zoo, kv_heads, arrangement):
    model = write_folder(zoo, kv_heads, arrangement)
    command(*EXPORT)
    assert_identical(load("llama", "out").state_dict(), model.state_dict())


@pytest.fixture
def training_from_converted(zoo):
    model = load("llama", zoo.folder("llama"))
    cut(model, Path("converted"), **TILED, hardware="trn2 converter", trained=False)
    return zoo.config("llama"), *zoo.from_seed("llama"), "model.pretrained=converted"


def test_training_refuses_it_too(training_from_converted):
    with pytest.raises(UserError, match=r"model\.nxdt_written_by"):
        inputs_of(*training_from_converted)


def test_a_corrected_answer_is_not_served_from_the_cache(zoo, training_from_converted):
    inputs_of(*training_from_converted, "model.nxdt_written_by=converter_trn1")
    spec = inputs_of(*training_from_converted, "model.nxdt_written_by=converter_trn2")
    original = load("llama", zoo.folder("llama"))
    assert_identical(load("llama", spec.pretrained.source).state_dict(), original.state_dict())


def test_the_advice_for_an_adapter_names_all_that_nxd_needs_to_merge_it(zoo):
    write_folder(zoo, 2, {"tp": 1})
    [shard] = Path("converted/model").iterdir()
    torch.save({"model.layers.0.self_attn.qkv_proj.lora_A.weight": torch.ones(1)}, shard)
    output = command(*EXPORT, status=MISTAKE)
    for setting in ("merge_lora: True", "save_lora_base: True", "merge_sharded_lora: False"):
        assert setting in output
