"""What an export says besides its weights' values: their type, its settings, and its card."""

import json
import shutil
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from helpers.exporting import checkpoint_of
from helpers.hf_folders import edited, text_of_notices
from helpers.one_device import inputs_of, run_of
from helpers.oracle import assert_identical
from helpers.zoo import load, write_rows
from safetensors.torch import load_file, save_file

from loomtrain import UserError, cli, load_config
from loomtrain.config.run_settings import RunSettings
from loomtrain.data.tokenizer import load_tokenizer
from loomtrain.interop.hf.card import model_card
from loomtrain.interop.hf.export import export
from loomtrain.interop.hf.input_settings import read_input_settings
from loomtrain.specs.families import family_of
from loomtrain.utils.repositories import Commits, Repository, Snapshot

LABELLED = ("data.train_dir=rows.jsonl", "data.val_dir=null")


def exported(*words, dtype=None):
    """Export the weights that a config starts from."""
    export(checkpoint_of(run_of(*words)), Path("model"), dtype)
    return Path("model")


def stored(folder):
    return load_file(Path(folder, "model.safetensors"))


class TestTheType:
    def test_a_bfloat16_base_comes_back_as_it_was_from_a_float32_run(self, zoo):
        base = edited(zoo, "llama")
        load("llama", base).bfloat16().save_pretrained(base)
        folder = exported(zoo.config("llama"), f"model.pretrained={base}")
        assert transformers.AutoModel.from_pretrained(folder).dtype == torch.bfloat16
        assert {tensor.dtype for tensor in stored(folder).values()} == {torch.bfloat16}
        assert_identical(stored(folder), stored(base))

    def test_a_model_from_a_seed_has_the_run_s_whatever_its_config_says(self, zoo):
        described = edited(zoo, "llama", dtype="bfloat16")
        words = *zoo.from_seed("llama"), f"model.model_config={described}"
        folder = exported(zoo.config("llama"), *words)
        assert {tensor.dtype for tensor in stored(folder).values()} == {torch.float32}

    def test_float16_is_the_weights_rounded(self, zoo):
        checkpoint_of(run_of(zoo.config("llama")))
        assert cli.main(["export", "checkpoint", "half", "--dtype", "float16"]) == 0
        assert transformers.AutoModel.from_pretrained("half").dtype == torch.float16
        rounded = {name: tensor.half() for name, tensor in stored(zoo.folder("llama")).items()}
        assert_identical(stored("half"), rounded)

    def test_a_weight_that_overflows_float16_is_refused(self, zoo):
        base = edited(zoo, "llama", {"model.norm.weight": torch.full((32,), -7e4)})
        with pytest.raises(UserError, match=r"model\.norm\.weight has a value of 70,000.*bfloat16"):
            exported(zoo.config("llama"), f"model.pretrained={base}", dtype="float16")
        assert not list(Path().glob("*model*"))

    def test_predictions_that_overflow_float16_are_refused(self, zoo):
        rows = [{"text": "w1", "label": price} for price in (-9e4, 0, 9e4)]
        write_rows(Path("rows.jsonl"), rows)
        with pytest.raises(UserError, match="predictions may reach"):
            exported(zoo.config("bert_classes"), "task=regression", *LABELLED, dtype="float16")


def test_how_the_base_was_run_is_not_exported(zoo):
    base = edited(zoo, "mixtral+lm", attn_implementation="flash_attention_2")
    words = f"model.pretrained={base}", "model.moe.output_router_logits=true"
    config = json.loads((exported(zoo.config("mixtral+lm"), *words) / "config.json").read_text())
    assert "attn_implementation" not in config
    assert config["output_router_logits"] is False


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "olmoe", "gpt_neox"])
def test_tensors_under_their_names_in_memory_come_back_under_the_usual_ones(zoo, family):
    name = f"{family}+lm"
    base = edited(zoo, name)
    load(name, zoo.folder(name)).save_pretrained(base, save_original_format=False)
    assert stored(base).keys() != stored(zoo.folder(name)).keys()
    folder = exported(zoo.config(name), f"model.pretrained={base}")
    assert_identical(stored(folder), stored(zoo.folder(name)))


def test_longrope_has_only_the_keys_that_transformers_4_accepts(zoo):
    config = json.loads((exported(zoo.config("phi3+lm")) / "config.json").read_text())
    assert config["rope_scaling"].keys() == {"type", "short_factor", "long_factor"}


def test_a_model_that_transformers_4_would_compute_differently_is_told_so(zoo):
    config = zoo.config("olmo3+lm")
    assert "with version 5" in text_of_notices(inputs_of(config))
    assert "with version 5" not in text_of_notices(inputs_of(config, "model.rope_theta=500000"))


def test_a_copy_knows_the_run_s_columns(zoo):
    rows = [{"claim": "w1", "source": "w2", "verdict": number} for number in (0, 1)]
    write_rows(Path("rows.jsonl"), rows)
    columns = {
        "data.text_column": "claim",
        "data.text_pair_column": "source",
        "data.label_column": "verdict",
        "data.label_names": ["no", "yes"],
    }
    words = [f"{key}={json.dumps(value)}" for key, value in columns.items()]
    shutil.copytree(exported(zoo.config("bert_classes"), *LABELLED, *words), "copy")
    assert columns.items() <= read_input_settings(Path("copy")).items()


def test_a_copy_names_an_own_task_without_its_private_folder(zoo):
    Path("mine.py").write_text("import loomtrain\nclass Mine(loomtrain.Classification): pass\n")
    folder = exported(zoo.config("bert_classes"), "task={_target_: mine.py:Mine}")
    assert read_input_settings(folder)["task"] == {"_target_": "mine.py:Mine"}
    assert not any(bytes(Path.cwd()) in file.read_bytes() for file in folder.iterdir())


def test_a_folder_s_settings_cannot_name_other_keys():
    Path("loomtrain.json").write_text('{"data.text_column": "a", "data.chat_template": "/file"}')
    settings = read_input_settings(Path())
    assert settings["data.text_column"] == "a"
    assert "data.chat_template" not in settings


class TestTheCard:
    CASES = (
        (
            "model_alignment_strategy.dpo.kl_beta=0.3",
            "model_alignment_strategy.peft={}",
            "trainer.max_steps=null",
            "trainer.max_epochs=2",
            "trainer.gradient_clip_val=null",
        ),
        ("model_alignment_strategy.orpo={}", "model.optim.sched.name=CosineAnnealing", "seed=5"),
    )

    @pytest.mark.parametrize("words", CASES, ids=["dpo", "orpo"])
    def test_its_settings_repeat_the_run(self, zoo, words):
        shutil.copytree(zoo.folder("llama"), "base")
        write_rows(Path("rows.jsonl"), [{"prompt": "w1", "chosen": "w2", "rejected": "w3"}])
        words = [*words, *LABELLED, "model.pretrained=base"]
        card = (exported(zoo.config("llama"), *words) / "README.md").read_text()
        assert str(Path.cwd()) not in card

        _, _, block = card.partition("`loomtrain train run.yaml`.\n")
        Path("run.yaml").write_text(textwrap.dedent(block).replace("PATH/TO", str(Path.cwd())))
        repeated = RunSettings.of(load_config("run.yaml"))
        original = RunSettings.of(load_config(zoo.config("llama"), words))
        assert repeated.trained == original.trained
        for key in ("trainer.max_steps", "trainer.max_epochs", "precision.type"):
            assert repeated.values[key] == original.values[key]

    def test_it_names_the_commits_that_the_run_read(self, zoo):
        checkpoint = checkpoint_of(run_of(zoo.config("llama")))
        names = {"model.pretrained": "some/model@v1", "data.train_dir": "hub:some/rows:train"}
        model = Snapshot(Repository("some/model", "v1"), "a" * 40)
        rows = Snapshot(Repository("some/rows", kind="dataset"), "b" * 40)
        settings = checkpoint.meta.settings
        settings = replace(settings, values=settings.values | names, commits=Commits((model, rows)))
        checkpoint.meta = replace(checkpoint.meta, settings=settings)

        card = model_card(checkpoint).decode()
        assert f"pretrained: some/model@{'a' * 40}\n" in card
        assert f"train_dir: hub:some/rows@{'b' * 40}:train\n" in card

    def test_the_user_s_text_stays_in_its_code_block(self, zoo):
        column = "a\n\n# <b>title</b>\u2028```"
        write_rows(Path("rows.jsonl"), [{column: "w1", "label": label} for label in "xy"])
        settings = yaml.safe_load(zoo.config("bert_classes").read_text())
        settings["data"]["text_column"] = column
        card = (exported(settings, *LABELLED) / "README.md").read_text()
        [line] = [line for line in card.splitlines() if "title" in line]
        assert line.startswith("    ")


class TestATokenizerThatTruncatesOnTheLeft:
    TEXT = "w1 w2 w3 w4 w5"

    @pytest.fixture
    def words(self, zoo):
        shutil.copytree(zoo.folder("bert_classes"), "base")
        left = transformers.AutoTokenizer.from_pretrained("base", truncation_side="left")
        left.save_pretrained("base")
        write_rows(Path("rows.jsonl"), [{"text": self.TEXT, "label": label} for label in "xy"])
        return zoo.config("bert_classes"), *LABELLED, "model.pretrained=base", "data.seq_length=5"

    def first_row(self, spec):
        return spec.tokenizer.hf.decode(spec.data.train[0]["tokens"])

    def test_does_so_in_training(self, words):
        assert self.first_row(inputs_of(*words)) == "[CLS] w3 w4 w5 [SEP]"

    def test_does_so_to_token_ids(self, words):
        tokens = transformers.AutoTokenizer.from_pretrained("base")(self.TEXT)["input_ids"]
        write_rows(Path("rows.jsonl"), [{"input_ids": tokens, "label": label} for label in "xy"])
        assert self.first_row(inputs_of(*words)) == "[CLS] w3 w4 w5 [SEP]"

    def test_does_so_once_it_is_exported(self, words):
        tokenizer = transformers.AutoTokenizer.from_pretrained(exported(*words))
        tokens = tokenizer(self.TEXT, truncation=True)["input_ids"]
        assert tokenizer.decode(tokens) == "[CLS] w3 w4 w5 [SEP]"

    def test_is_overruled_by_the_setting_that_stored_runs_have(self, words):
        spec = inputs_of(*words, "data.tokenizer.truncation_side=right")
        assert self.first_row(spec) == "[CLS] w1 w2 w3 [SEP]"


class TestAQwen2ModelWithAnotherTokenizer:
    @pytest.fixture
    def words(self, zoo):
        return zoo.config("qwen2+lm"), f"data.tokenizer.type={zoo.folder('bert_masked')}"

    def test_keeps_it_when_its_export_is_used(self, words):
        assert load_tokenizer(exported(*words)).encode(["w1 w2"]) == [[6, 7]]

    def test_is_told_how_to_load_it(self, words):
        assert "with transformers.PreTrainedTokenizerFast" in text_of_notices(inputs_of(*words))
        advised = transformers.PreTrainedTokenizerFast.from_pretrained(exported(*words))
        assert advised("w1 w2")["input_ids"] == [2, 6, 7, 3]


def test_a_new_model_with_far_more_rows_than_tokens_is_told_so(zoo):
    words = zoo.config("llama"), *zoo.from_seed("llama")
    assert "model.vocab_size=67" in text_of_notices(inputs_of(*words, "model.vocab_size=2048"))
    assert "model.vocab_size" not in text_of_notices(inputs_of(*words, "model.vocab_size=128"))


def test_examples_past_the_tokenizer_s_own_length_are_told_of(zoo):
    shutil.copytree(zoo.folder("bert_classes"), "base")
    transformers.AutoTokenizer.from_pretrained("base", model_max_length=8).save_pretrained("base")
    words = zoo.config("bert_classes"), "model.pretrained=base", "data.seq_length=null"
    assert "set data.seq_length=8" in text_of_notices(inputs_of(*words))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("llama", "model.norm.weight"),
        ("llama_classes", "model.norm.weight"),
        ("gpt2+tags", "transformer.ln_f.bias"),
        ("modernbert+masked", "model.final_norm.bias"),
    ],
)
def test_a_base_without_its_final_norm_is_refused(zoo, name, key):
    base = edited(zoo, name)
    tensors = {own: tensor.clone() for own, tensor in stored(base).items() if own != key}
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(UserError, match=f"has no tensor {key}. Copy"):
        inputs_of(zoo.config(name), f"model.pretrained={base}")


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4", "nemotron_h", "lfm2"])
def test_a_model_with_other_kinds_of_layer_is_not_told_to_describe_a_family(model_type):
    with pytest.raises(UserError, match="does not train models with") as refusal:
        family_of(model_type)
    assert "model.family" not in str(refusal.value)
