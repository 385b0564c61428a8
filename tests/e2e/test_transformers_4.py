"""Serving environments lag. An export is the same model and tokenizer in `transformers` 4.57."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import mkdtemp

import pytest
import tokenizers
import transformers
from helpers import read_exports
from helpers.exporting import checkpoint_of, own_logits
from helpers.hf_folders import edited
from helpers.one_device import run_of
from helpers.oracle import assert_rounding
from helpers.zoo import BY_FAMILY, load

from loomtrain.data.tokenizer import load_tokenizer, train_tokenizer
from loomtrain.interop.hf.export import export, export_adapter
from loomtrain.interop.hf.tokenizer_files import for_serving
from loomtrain.interop.hf.write import write_files
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.utils.hub import model_source

pytestmark = [pytest.mark.slow, pytest.mark.network]

# They go before this environment's own versions, whose torch they use.
OLD_PACKAGES = ("transformers==4.57.*", "tokenizers<=0.23.0", "huggingface_hub<1")
# The zoo's model of a family has all of its features, such as a scaled RoPE. These add other RoPE.
MODELS = [
    "llama3",
    "llama_linear",
    *(name for name in BY_FAMILY if name.endswith(("lm", "masked"))),
]
# Version 4 cannot describe an OLMo 3 with another theta than the published one. Start-up says so.
OVERRIDES = {"olmo3+lm": ["model.rope_theta=500000"]}
# Version 5 has another name for each of these modules, which an adapter trains whole.
RENAMED_MODULES = {"gpt_neox+lm": "lm_head", "mixtral+lm": "mlp.gate"}
TEXT = "\n".join(topics.values())[:70_000]


def published(name):
    return lambda: load_tokenizer(model_source(name))


def saved(tokenizer):
    folder = Path(mkdtemp(dir="."))
    tokenizer.save_pretrained(folder)
    return load_tokenizer(folder)


def trained_here():
    return train_tokenizer([([TEXT], 1)], cache_key="for version 4", size=600)


def of_class(kind, **settings):
    model = json.loads(trained_here().files["tokenizer.json"].read_bytes())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    return saved(kind(vocab=model["vocab"], merges=merges, **settings))


def with_a_prefix_space():
    trained = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    trained.train_from_iterator([TEXT], vocab_size=500, show_progress=False)
    roles = {"eos_token": "<end>", "extra_special_tokens": ["<turn>"], "truncation_side": "left"}
    return saved(transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, **roles))


def like_qwen():
    model = json.loads(with_a_prefix_space().files["tokenizer.json"].read_bytes())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    turns = ["<|im_start|>", "<|im_end|>"]
    return saved(transformers.Qwen2Tokenizer(model["vocab"], merges, extra_special_tokens=turns))


# By name: the type of the model that it is exported with, and how to get it.
TOKENIZERS = {
    "smollm2": ("llama", published("HuggingFaceTB/SmolLM2-135M-Instruct")),
    "gpt2": ("gpt2", published("openai-community/gpt2")),
    "pythia": ("gpt_neox", published("EleutherAI/pythia-70m")),
    "bert": ("bert", published("google-bert/bert-base-uncased")),
    "distilbert": ("distilbert", published("distilbert/distilbert-base-uncased")),
    "roberta": ("roberta", published("FacebookAI/roberta-base")),
    "xlm-roberta": ("xlm-roberta", published("FacebookAI/xlm-roberta-base")),
    "modernbert": ("modernbert", published("answerdotai/ModernBERT-base")),
    "trained-here": ("llama", trained_here),
    "prefix-space": ("llama", with_a_prefix_space),
    "qwen": ("qwen2", like_qwen),
    "llama-without-bos": ("llama", lambda: of_class(transformers.LlamaTokenizer)),
    "llama-with-eos": (
        "mistral",
        lambda: of_class(
            transformers.LlamaTokenizer, add_bos_token=True, add_eos_token=True, legacy=True
        ),
    ),
    "gemma": (
        "gemma3_text",
        lambda: of_class(
            transformers.GemmaTokenizer, extra_special_tokens={"boi_token": "<start_of_image>"}
        ),
    ),
}


def export_model(zoo, name, folder, *overrides):
    """Return the run's own logits."""
    run = run_of(zoo.config(name), *overrides)
    export(checkpoint_of(run, folder=f"checkpoint-{folder.name}"), folder)
    return own_logits(run, read_exports.TOKENS[0])


def export_trained_adapter(zoo, name, folder):
    """Return the run's own logits. The folder gets a copy of the base."""
    whole = f"model_alignment_strategy.peft.modules_to_save=[{RENAMED_MODULES[name]}]"
    run = run_of(zoo.config(name), whole, "model.optim.lr=1e-2")
    export_adapter(checkpoint_of(run, steps=2, folder=f"adapted-{name}"), folder)
    shutil.copytree(zoo.folder(name), folder / "base")
    return own_logits(run, read_exports.TOKENS[0])


def export_tokenizer(name, folder):
    """Return the results of the tokenizer that a run would train with."""
    model_type, make = TOKENIZERS[name]
    tokenizer = make()
    config = {"model_type": model_type, "vocab_size": tokenizer.info.size}
    files = {own: path.read_bytes() for own, path in tokenizer.files.items()}
    write_files(for_serving(files, Architecture(config, checked=False), Head.LM), folder)
    (folder / "config.json").write_text(json.dumps(config))
    return read_exports.tokenizer_results(tokenizer.hf)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def ours(zoo, root):
    """Make all exports, and return what loomtrain itself gives for each."""
    with chdir(root):
        models = {}
        for name in MODELS:
            models[name] = export_model(zoo, name, root / "models" / name, *OVERRIDES.get(name, ()))
        base = edited(zoo, "llama")
        load("llama", base).bfloat16().save_pretrained(base)
        half = export_model(zoo, "llama", root / "models/bf16", f"model.pretrained={base}")
        by_name = {name: export_tokenizer(name, root / "tokenizers" / name) for name in TOKENIZERS}
        adapters = {
            name: export_trained_adapter(zoo, name, root / "adapters" / name)
            for name in RENAMED_MODULES
        }
    return {"models": models | {"bf16": half}, "adapters": adapters, "tokenizers": by_name}


@pytest.fixture(scope="module")
def in_version_4(root, ours):
    packages = root / "packages"
    install = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", packages, *OLD_PACKAGES], check=True)

    variables = os.environ | {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-P", read_exports.__file__, root], env=variables, check=True)
    results = json.loads((root / "results.json").read_text())
    assert results["version"].startswith("4.57.")
    return results


@pytest.mark.parametrize("name", [*MODELS, "bf16"])
def test_a_model_gives_the_run_s_logits(ours, in_version_4, name):
    results = in_version_4["models"][name]
    assert "error" not in results, results["error"]
    assert results["unmatched"] == []
    assert results["dtype"] == ("torch.bfloat16" if name == "bf16" else "torch.float32")
    assert_rounding(results["logits"], ours["models"][name])


@pytest.mark.parametrize("name", RENAMED_MODULES)
def test_an_adapter_gives_the_run_s_logits(ours, in_version_4, name):
    results = in_version_4["adapters"][name]
    assert "error" not in results, results["error"]
    assert_rounding(results["logits"], ours["adapters"][name])


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_tokenizer_gives_the_run_s_tokens_in_both_versions(root, ours, in_version_4, name):
    in_version_5 = read_exports.exported_tokenizer_results(root / "tokenizers" / name)
    expected = ours["tokenizers"][name]
    assert {key: in_version_5[key] for key in expected} == expected

    results = in_version_4["tokenizers"][name]
    assert "error" not in results, results["error"]
    assert results == in_version_5
