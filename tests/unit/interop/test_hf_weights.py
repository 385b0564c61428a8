"""The weights' files of a Hugging Face folder as they come in."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from helpers.hf_folders import assert_same_logits, edited, text_of_notices
from helpers.nxdt_shards import cut
from helpers.one_device import inputs_of
from helpers.zoo import load

from loomtrain import UserError

# A model, and a tensor that its file leaves out because it is tied to another.
TIED_TENSORS = [
    ("llama_tied", "lm_head.weight"),
    ("bert_masked", "cls.predictions.decoder.weight"),
    ("roberta_masked", "lm_head.decoder.bias"),
]


def tied_values(zoo, name, key):
    return load(name, zoo.folder(name)).get_parameter(key).detach()


@pytest.mark.parametrize(("name", "key"), TIED_TENSORS)
def test_a_stored_head_that_differs_from_its_twin_is_kept(zoo, name, key):
    folder = edited(zoo, name, {key: tied_values(zoo, name, key).flip(0)})
    said = assert_same_logits(zoo, name, folder)
    expected = "unused: lm_head.bias" if key.endswith("bias") else "not tied"
    assert expected in said


@pytest.mark.parametrize(("name", "key"), TIED_TENSORS)
def test_a_stored_head_that_equals_its_twin_stays_tied(zoo, name, key):
    folder = edited(zoo, name, {key: tied_values(zoo, name, key)})
    spec = inputs_of(zoo.config(name), f"model.pretrained={folder}")
    assert spec.architecture.tied
    assert spec.pretrained.notice is None


def test_what_converting_an_nxdt_checkpoint_found_is_not_lost_in_the_cache(zoo, tmp_path):
    checkpoint = cut(load("llama", zoo.folder("llama")), tmp_path / "a.ckpt", tp=2)
    tied = edited(zoo, "llama", tie_word_embeddings=True)
    words = (f"model.pretrained={checkpoint}", f"model.model_config={tied}", "model.num_layers=3")
    for _ in ("converted", "from the cache"):
        spec = inputs_of(zoo.config("llama"), *words)
        assert not spec.architecture.tied  # the checkpoint has a head of its own
        assert "unused: model.layers.3." in text_of_notices(spec)


@pytest.fixture
def without_weights(zoo):
    folder = edited(zoo, "llama_tied")
    (folder / "model.safetensors").unlink()
    return folder


def test_pickled_weights_load(zoo, without_weights):
    model = load("llama_tied", zoo.folder("llama_tied"))
    path = without_weights / "pytorch_model.bin"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    assert "Weights of" not in assert_same_logits(zoo, "llama_tied", without_weights, model)


def test_pickled_weights_load_from_several_files(zoo, without_weights):
    model = load("llama_tied", zoo.folder("llama_tied"))
    state = model.state_dict()
    weight_map = {key: f"part-{index % 2}.bin" for index, key in enumerate(state)}
    for file in set(weight_map.values()):
        tensors = {key: tensor for key, tensor in state.items() if weight_map[key] == file}
        torch.save(tensors, without_weights / file)
    index = json.dumps({"weight_map": weight_map})
    (without_weights / "pytorch_model.bin.index.json").write_text(index)
    assert_same_logits(zoo, "llama_tied", without_weights, model)


class TouchesAFile:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_no_code_in_a_pickle_runs(zoo, without_weights):
    torch.save({"weight": TouchesAFile()}, without_weights / "pytorch_model.bin")
    with pytest.raises(UserError, match="holds more than tensors"):
        inputs_of(zoo.config("llama_tied"), f"model.pretrained={without_weights}")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (torch.ones(67, 32, dtype=torch.int8), r"lm_head\.weight as I8"),
        (torch.ones(68, 32), r"as \[68, 32\], but the model needs \[67, 32\]"),
        (torch.ones(0, 32), r"as \[0, 32\], but the model needs \[67, 32\]"),
    ],
    ids=["quantized", "more rows", "no rows"],
)
def test_a_tensor_that_does_not_fit_is_refused(zoo, head, message):
    folder = edited(zoo, "llama", {"lm_head.weight": head})
    with pytest.raises(UserError, match=message):
        inputs_of(zoo.config("llama"), f"model.pretrained={folder}")


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"weight_map": {"x"', "cannot be read as JSON"),
        ("{}", "has no weight_map"),
        ('{"weight_map": ["a.safetensors"]}', "has no weight_map"),
        ('{"weight_map": {"x": 5}}', "not a file of its folder"),
        ('{"weight_map": {"x": "../a.safetensors"}}', "not a file of its folder"),
        ('{"weight_map": {"x": "b.safetensors"}}', "lacks b.safetensors"),
        ('{"weight_map": {"x": "a.safetensors"}}', "lacks x, which the index puts there"),
    ],
)
def test_a_broken_index_is_refused(zoo, index, message):
    folder = edited(zoo, "llama")
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    (folder / "model.safetensors.index.json").write_text(index)
    with pytest.raises(UserError, match=message):
        inputs_of(zoo.config("llama"), f"model.pretrained={folder}")


def test_the_config_may_name_the_weights_file(zoo):
    wrong_head = {"lm_head.weight": torch.ones(67, 32)}
    folder = edited(zoo, "llama", wrong_head, transformers_weights="chosen.safetensors")
    shutil.copy(zoo.folder("llama") / "model.safetensors", folder / "chosen.safetensors")
    assert_same_logits(zoo, "llama", folder)


def test_an_adapter_is_refused_with_advice_that_keeps_it(zoo):
    settings = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(load("llama", zoo.folder("llama")), settings).eval()
    beside_its_base = edited(zoo, "llama")
    adapted.save_pretrained(beside_its_base)
    adapted.save_pretrained("alone")
    for words in (
        [f"model.pretrained={beside_its_base}"],
        ["model.pretrained=alone", f"model.model_config={beside_its_base}"],
    ):
        with pytest.raises(UserError, match=r"holds a PEFT adapter.*merge_and_unload"):
            inputs_of(zoo.config("llama"), *words)

    merged = peft.AutoPeftModelForCausalLM.from_pretrained(str(beside_its_base)).merge_and_unload()
    merged.save_pretrained("merged")
    assert_same_logits(zoo, "llama", "merged", adapted)
