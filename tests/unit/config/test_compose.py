"""Files, groups and mappings, merged in the documented order."""

from pathlib import Path

import hydra
import numpy as np
import pytest
from helpers.small_config import keys_without_effect, load
from omegaconf import OmegaConf

from loomtrain import UserError, load_config
from loomtrain.config.overrides import parse_request
from loomtrain.resolve.model import architecture_of
from loomtrain.resolve.read import read


@pytest.fixture
def file_with_groups():
    Path("cluster").mkdir()
    Path("cluster/small.yaml").write_text("# @package _global_\nseed: 5")
    Path("cluster/large.yaml").write_text("# @package _global_\nseed: 6")
    Path("mine.yaml").write_text(
        "defaults: [{model: llama3_8b}, {parallel: tp8}, {cluster: small}, _self_]\n"
        "model: {num_layers: 8}"
    )
    return "mine.yaml"


def test_a_file_elsewhere_can_use_the_built_in_groups(file_with_groups):
    config = load_config(file_with_groups)
    assert architecture_of(config).hidden_size == 4096
    assert config.distributed_strategy.tensor_model_parallel_size == 8


def test_a_files_own_keys_override_its_groups(file_with_groups):
    assert architecture_of(load_config(file_with_groups)).layers == 8


@pytest.mark.parametrize(
    ("overrides", "seed"), [([], 5), (["cluster=large"], 6), (["+cluster=large"], 6)]
)
def test_a_file_can_have_groups_of_its_own(file_with_groups, overrides, seed):
    assert load_config(file_with_groups, overrides).seed == seed


def test_a_group_on_the_command_line_clears_the_files_sizes(file_with_groups):
    config = load_config(file_with_groups, ["model=llama3_70b"])
    assert architecture_of(config).layers == 80


def test_a_value_wins_over_a_group_that_is_typed_after_it(file_with_groups):
    config = load_config(file_with_groups, ["model.hidden_size=512", "model=llama3_70b"])
    assert architecture_of(config).hidden_size == 512


def test_a_layout_replaces_the_quickstarts_device():
    assert load_config().trainer.accelerator == "cpu"
    assert load_config(overrides=["parallel=tp2"]).trainer.accelerator == "auto"


def test_a_model_replaces_the_files_model_but_not_its_optimizer():
    Path("a.yaml").write_text("model: {pretrained: some/model, optim: {lr: 0.5}}")
    config = load_config("a", ["model=tiny_llama"])
    assert config.model.pretrained is None
    assert architecture_of(config).hidden_size == 128
    assert config.model.optim.lr == 0.5


def test_an_optimizer_replaces_all_of_the_files():
    optim = load_config(overrides=["optim=sgd"]).model.optim
    assert optim.name == "sgd"
    assert optim.betas is None


def test_a_mapping_means_what_its_file_would():
    Path("run.yaml").write_text(
        "defaults: [quickstart, _self_]\ndata: {train_dir: a}\nmodel: {optim: {betas: [0.5, 0.25]}}"
    )
    mapping = {
        "defaults": ["quickstart", "_self_"],
        "data": {"train_dir": Path("a")},
        "model": {"optim": {"betas": (np.float32(0.5), 0.25)}},
    }
    assert load_config(mapping, ["seed=3"]) == load_config("run", ["seed=3"])
    assert load_config(OmegaConf.load("run.yaml")) == load_config("run")


def test_a_scripts_mapping_is_left_as_it_was():
    mapping = {"trainer": {"max_steps": 3}}
    load_config(mapping, ["model=tiny_llama", "trainer.max_steps=4"])
    assert mapping == {"trainer": {"max_steps": 3}}


def test_a_mapping_is_named_run():
    assert load_config({}, ["model=tiny_llama"]).name == "run"


def test_a_program_that_uses_hydra_itself_can_load_a_config():
    with hydra.initialize(config_path=None, version_base="1.3"):
        assert load_config().trainer.max_steps == 500
        assert hydra.compose(overrides=["+own=1"]) == {"own": 1}


def test_hydras_own_section_has_no_effect():
    config = load("defaults: [_self_]\nhydra: {run: {dir: x}}")
    assert keys_without_effect(config) == ["hydra"]


def test_a_folder_is_not_taken_for_a_config():
    with pytest.raises(UserError, match=r"is a folder\. Name a YAML file"):
        load_config(".")


@pytest.mark.parametrize(("recipe", "accelerator"), [("quickstart", "cpu"), ("bert_yelp", "auto")])
def test_an_automatic_layout_keeps_the_devices_of_the_recipe(recipe, accelerator):
    trainer = read(parse_request(recipe, ["parallel=auto"])).config.trainer
    assert (trainer.devices, trainer.accelerator) == (2, accelerator)


def test_a_recipe_reads_all_of_the_users_own_files():
    own = read(parse_request("bert_yelp", ["data.train_dir=mine.csv"])).config
    assert own.data.dev_choose_samples is None


MIXTURE = "data: {train_dir: [{path: a.txt, weight: 1}, {path: b.txt, weight: 3}]}"


def test_an_override_changes_one_entry_of_a_list():
    sources = load(MIXTURE, "data.train_dir.0.weight=0.5").data.train_dir
    assert [(Path(source.path).name, source.weight) for source in sources] == [
        ("a.txt", 0.5),
        ("b.txt", 3),
    ]


def test_an_entry_that_a_list_lacks_is_refused():
    with pytest.raises(UserError, match=r"data\.train_dir has 2\. They count from 0"):
        load(MIXTURE, "data.train_dir.2.weight=0.5")
