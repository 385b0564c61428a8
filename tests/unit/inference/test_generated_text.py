"""Generated text is exactly what the model wrote. The model here follows a script."""

import shutil
from itertools import pairwise

import pytest
import torch
import transformers
from helpers import chat
from helpers.chat import PIECES
from helpers.hf_folders import edited
from helpers.predicting import cells, predicted, with_json
from tokenizers.pre_tokenizers import Metaspace


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return chat.make_folders(tmp_path_factory.mktemp("letters"))


def with_logits(folders, logits):
    """Save a model whose logits depend on the last token alone, as {(last, next): logit}."""
    size = len(PIECES)
    config = transformers.LlamaConfig(
        vocab_size=size,
        hidden_size=size,
        intermediate_size=2,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=2,
        eos_token_id=PIECES.index("</s>"),
    )
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(size))
        model.model.norm.weight.fill_(size**-0.5)
        for (last, following), logit in logits.items():
            model.lm_head.weight[PIECES.index(following), PIECES.index(last)] = logit
    shutil.copytree(folders / "base", "model")
    model.save_pretrained("model")
    return "model"


def writing(folders, pieces):
    """Save a model that writes these pieces after a question mark, and then stops."""
    return with_logits(folders, dict.fromkeys(pairwise(["?", *pieces, "</s>"]), 1.0))


@pytest.mark.parametrize(
    ("pieces", "text"),
    [
        (["<tool>"], "<tool>"),
        (["a", "<user>", "b", "<unk>"], "a<user>b<unk>"),
        (["▁no", "▁", ".", "\n"], " no .\n"),
        ([], ""),
    ],
)
def test_the_text_has_every_token_and_space_that_the_model_wrote(folders, pieces, text):
    model = writing(folders, pieces)
    with_json(model, "tokenizer_config.json", clean_up_tokenization_spaces=True)
    assert cells(predicted(model, ["q?", "a longer q?"]), "prediction") == [text, text]


@pytest.mark.parametrize(("scheme", "text"), [("first", " no"), ("always", "no")])
def test_a_space_that_the_tokenizer_adds_after_a_control_token_is_no_text(folders, scheme, text):
    model = with_logits(folders, {("<assistant>", "▁no"): 1.0, ("▁no", "</s>"): 1.0})
    backend = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
    backend.pre_tokenizer = Metaspace(prepend_scheme=scheme, split=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.save_pretrained(model)
    assert tokenizer.tokenize(f"<assistant>{text}") == ["<assistant>", "▁no"]
    assert cells(predicted(model, ["q<assistant>"]), "prediction") == [text]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.1},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": [PIECES.index("b")]},
        {"num_beams": 2},
        {"min_new_tokens": 3},
    ],
)
def test_the_folders_settings_leave_the_likeliest_text_alone(folders, told, settings):
    logits = {("?", "b"): 1.0, ("?", "h"): 0.95, ("b", "</s>"): 1.0, ("h", "</s>"): 9.0}
    model = with_json(with_logits(folders, logits), "generation_config.json", **settings)
    assert cells(predicted(model, ["b?"], max_new_tokens=4), "prediction") == ["b"]
    assert f"sets {next(iter(settings))}. That is not applied" in told()


def test_a_sample_keeps_to_the_folders_cut_off(folders, told):
    model = writing(folders, ["a"])
    with_json(model, "generation_config.json", do_sample=True, top_k=1)
    assert cells(predicted(model, ["q?"] * 4, temperature=5), "prediction") == ["a"] * 4
    assert "Sampling with the model's own top_k=1." in told()


def test_a_text_that_was_cut_short_is_named(folders, told):
    rows = predicted(writing(folders, ["a", "b", "c"]), ["q?"], max_new_tokens=2)
    assert cells(rows, "prediction") == ["ab"]
    assert "Input 1 reached --max-new-tokens" in told()


@pytest.mark.parametrize(
    "left_over", [{"output_router_logits": True}, {"attn_implementation": "flash_attention_2"}]
)
def test_what_a_config_keeps_from_its_training_changes_no_text(zoo, left_over):
    prompts = ["w1", "w2 w3 w4"]
    found = predicted(edited(zoo, "mixtral+lm", **left_over), prompts, max_new_tokens=3)
    assert found == predicted(zoo.folder("mixtral+lm"), prompts, max_new_tokens=3)
