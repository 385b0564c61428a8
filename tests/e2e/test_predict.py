"""`predict` against the pipelines of `transformers`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers.processes import command, summary
from helpers.zoo import CLASSES, WORDS, write_rows

from loomtrain import cli
from loomtrain.inference.output import write_rows as write_predictions
from loomtrain.utils.signals import handlers_restored

TEMPLATE = (
    "{% for m in messages %}"
    "{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} [SEP] "
    "{% endfor %}"
    "{% if add_generation_prompt %}w2 {% endif %}"
)


def texts(count, longest=15):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, random.integers(1, longest))) for _ in range(count)]


def here(*words, status=0):
    """Run a command that forks no ranks in this process, which has the models imported."""
    with handlers_restored():
        assert cli.main([str(word) for word in words]) == status


def column(rows, name):
    return [row[name] for row in rows]


def predicted(source, rows, *words, run=here):
    Path("out.jsonl").unlink(missing_ok=True)
    run("predict", source, write_rows(Path("in.jsonl"), rows), "--out", "out.jsonl", *words)
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


@pytest.fixture
def printed(capsys):
    """A function that runs a command here, and returns the last line of its answer or its error."""

    def last_line(*words, status=0):
        here(*words, status=status)
        captured = capsys.readouterr()
        text = captured.out if status == 0 else captured.err
        return text.splitlines()[-1]

    return last_line


def changed(zoo, name, **settings):
    """Copy a model, with these settings in its config.json, and return its folder."""
    folder = Path(shutil.copytree(zoo.folder(name), "changed"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return str(folder)


def pairs_with_moods():
    """Return rows of which some will be truncated, and every fifth has no label."""
    rows = []
    for number, (first, second) in enumerate(zip(texts(41, 80), reversed(texts(41)), strict=True)):
        mood = CLASSES[number % 3] if number % 5 else ""
        rows.append({"id": f"00{number}", "a": first, "b": second, "mood": mood})
    return rows


PAIRS = pairs_with_moods()


@pytest.fixture(scope="module")
def classifier(zoo, tmp_path_factory):
    """The folder of a run that has learned to classify `PAIRS`."""
    folder = tmp_path_factory.mktemp("classifier")
    train = write_rows(folder / "train.jsonl", [row for row in PAIRS if row["mood"]])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        command(
            "train",
            zoo.config("bert_classes"),
            f"data.train_dir={train}",
            "data.val_dir=null",
            "data.text_column=a",
            "data.text_pair_column=b",
            "data.label_column=mood",
            "exp_manager.explicit_log_dir=run",
        )
    return folder / "run"


def classes_by_pipeline(classifier, rows):
    pipeline = transformers.pipeline("text-classification", str(classifier / "model"))
    return pipeline([{"text": row["a"], "text_pair": row["b"]} for row in rows], truncation=True)


def test_classes_are_those_of_the_pipeline(classifier):
    found = predicted(classifier, PAIRS, "data.micro_batch_size=2")
    expected = classes_by_pipeline(classifier, PAIRS)
    assert column(found, "prediction") == column(expected, "label")
    assert column(found, "probability") == pytest.approx(column(expected, "score"), abs=1e-5)


def test_a_copy_of_the_model_predicts_what_the_run_does(classifier):
    copy = shutil.copytree(classifier / "model", "copy")
    assert predicted(copy, PAIRS) == predicted(classifier, PAIRS)


def test_a_prediction_keeps_the_columns_of_its_row(classifier):
    found = predicted(classifier, PAIRS)
    for name in PAIRS[0]:
        assert column(found, name) == column(PAIRS, name)


def test_only_rows_with_a_label_are_marked_right_or_wrong(classifier):
    for row in predicted(classifier, PAIRS):
        if row["mood"]:
            assert row["correct"] == (row["prediction"] == row["mood"])
        else:
            assert row.get("correct") is None


def test_two_ranks_predict_from_a_checkpoint_what_one_does_from_the_run(classifier):
    checkpoint = classifier / "checkpoints/step-5"
    on_two = predicted(checkpoint, PAIRS, "data.micro_batch_size=2", "parallel=dp2", run=command)
    assert on_two == predicted(classifier, PAIRS, "data.micro_batch_size=2")


def test_a_pair_on_the_command_line_gets_its_class_printed(classifier, printed):
    row = PAIRS[0]
    line = printed("predict", classifier / "model", "--text", row["a"], "--text", row["b"])
    [expected] = classes_by_pipeline(classifier, [row])
    assert line == f"{expected['label']} (probability {expected['score']:.4f})"


def test_an_existing_file_is_not_replaced(classifier, printed):
    rows = write_rows(Path("in.jsonl"), PAIRS)
    Path("kept.csv").write_text("the user's")
    assert "exists" in printed("predict", classifier, rows, "--out", "kept.csv", status=2)
    assert Path("kept.csv").read_text() == "the user's"


def test_a_bad_last_row_leaves_no_partial_file(classifier):
    rows = write_rows(Path("bad.jsonl"), [*PAIRS, {"a": "w1"}])
    two_ranks = ["parallel=dp2", "data.micro_batch_size=1"]
    refusal = command("predict", classifier, rows, "--out", "new.csv", *two_ranks, status=2)
    assert "line 42 has no column 'b'" in refusal
    assert not list(Path().glob("*new.csv*"))


def scores_by_pipeline(folder, rows):
    """Return for each row the score of every class."""
    pipeline = transformers.pipeline("text-classification", folder)
    scores = []
    for answer in pipeline(column(rows, "text"), top_k=None):
        scores.append({entry["label"]: entry["score"] for entry in answer})
    return scores


ROWS_WITH_TARGETS = [{"text": text, "x": 1, "y": 2, "z": 3, "label": ["glad"]} for text in texts(6)]


def test_a_regression_gives_the_scores_of_the_pipeline(zoo):
    folder = changed(zoo, "llama_classes", problem_type="regression")  # which has no pad token
    found = predicted(folder, ROWS_WITH_TARGETS, "data.label_column=[x,y,z]")
    for row, scores in zip(found, scores_by_pipeline(folder, ROWS_WITH_TARGETS), strict=True):
        assert row["prediction"] == pytest.approx([scores[name] for name in CLASSES], abs=1e-5)
        assert row["error"] == pytest.approx(np.subtract(row["prediction"], [1, 2, 3]))


def test_sets_of_classes_are_those_of_the_pipeline(zoo):
    folder = changed(zoo, "llama_classes", problem_type="multi_label_classification")
    found = predicted(folder, ROWS_WITH_TARGETS)
    for row, scores in zip(found, scores_by_pipeline(folder, ROWS_WITH_TARGETS), strict=True):
        assert row["probabilities"] == pytest.approx(scores, abs=1e-5)
        assert row["prediction"] == [name for name in CLASSES if scores[name] > 0.5]
        assert row["correct"] == (row["prediction"] == ["glad"])


def all_calm(sentence):
    words = sentence.split()
    return {"tokens": words, "ner_tags": ["calm"] * len(words)}


def test_a_word_gets_the_tag_that_the_pipeline_gives_its_first_token(zoo):
    tagger = str(zoo.folder("roberta+tags"))
    sentences = [*texts(9), "w1, w2"]
    found = predicted(tagger, [all_calm(sentence) for sentence in sentences])

    pipeline = transformers.pipeline("ner", tagger)
    for row, sentence in zip(found, sentences, strict=True):
        first_tokens = [token for token in pipeline(sentence) if sentence[token["start"]] != ","]
        assert row["prediction"] == column(first_tokens, "entity")
        assert row["probability"] == pytest.approx(column(first_tokens, "score"), abs=1e-5)
        assert row["correct"] == (set(row["prediction"]) == {"calm"})


def test_every_word_of_a_row_that_is_too_long_is_tagged(zoo):
    tagger = zoo.folder("roberta+tags")  # which has 63 positions
    [row] = predicted(tagger, [all_calm("w3 " * 70)])
    assert len(row["prediction"]) == 70
    assert None not in row["prediction"]


def test_a_mask_is_filled_as_by_the_pipeline(zoo):
    model = str(zoo.folder("bert_masked"))
    masked = [f"{text} [MASK] w4" for text in texts(5)]
    found = predicted(model, [{"text": text} for text in masked])
    expected = [best for [best] in transformers.pipeline("fill-mask", model)(masked, top_k=1)]
    assert column(found, "prediction") == column(expected, "token_str")
    assert column(found, "probability") == pytest.approx(column(expected, "score"), abs=1e-5)


def test_two_masks_are_filled_as_by_the_pipeline(zoo):
    model = str(zoo.folder("bert_masked"))
    text = "[MASK] w1 [MASK]"
    [row] = predicted(model, [{"text": text}])
    [first], [second] = transformers.pipeline("fill-mask", model)(text, top_k=1)
    assert row["filled"] == f"{first['token_str']} w1 {second['token_str']}"


def test_the_mask_of_another_tokenizer_is_refused(zoo, printed):
    refusal = printed("predict", zoo.folder("bert_masked"), "--text", "w1 <mask>", status=2)
    assert "Write [MASK]" in refusal


SHORT = "--max-new-tokens", 8, "data.micro_batch_size=3"
CHATS = [[{"role": "user", "content": text}] for text in texts(4)]
TEXT_ROWS = [{"text": text} for text in texts(5)]
CHAT_ROWS = [{"messages": [*chat, {"role": "assistant", "content": "w9"}]} for chat in CHATS]


@pytest.fixture
def chat_model(zoo):
    """The folder of a Llama whose tokenizer has a chat template, and adds no tokens of its own."""
    folder = changed(zoo, "llama")
    backend = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    backend.post_processor = None
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="[SEP]", unk_token="[UNK]"
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def generated_by_pipeline(folder, prompt):
    pipeline = transformers.pipeline("text-generation", folder)
    greedy = {"do_sample": False, "max_new_tokens": 8}
    [answer] = pipeline(prompt, return_full_text=False, skip_special_tokens=False, **greedy)
    return answer["generated_text"].removesuffix("[SEP]").rstrip()  # which it stops at


def test_generated_text_is_that_of_the_pipeline(chat_model):
    found = column(predicted(chat_model, TEXT_ROWS + CHAT_ROWS, *SHORT), "prediction")
    assert found == [generated_by_pipeline(chat_model, prompt) for prompt in texts(5) + CHATS]
    assert len(set(found)) > 5


def test_a_text_on_the_command_line_is_a_message_to_a_chat_model(chat_model, printed):
    [message] = CHATS[0]
    reply = printed("predict", chat_model, "--text", message["content"], *SHORT)
    assert reply == generated_by_pipeline(chat_model, [message])


def test_sampling_does_not_depend_on_the_layout(chat_model):
    rows = TEXT_ROWS + CHAT_ROWS
    sampling = [*SHORT, "--temperature", 1]
    sampled = predicted(chat_model, rows, *sampling)
    assert sampled != predicted(chat_model, rows, *SHORT)
    assert sampled == predicted(chat_model, rows, *sampling, "parallel=tp2", run=command)


def test_a_prompt_is_given_the_form_that_the_model_was_trained_on(zoo, chat_model, printed):
    instructions = [{"instruction": text, "response": "w9"} for text in texts(12, 5)]
    command(
        "train",
        zoo.config("llama"),
        f"model.pretrained={chat_model}",
        f"data.train_dir={write_rows(Path('train.jsonl'), instructions)}",
        "data.val_dir=null",
        "data.prompt_form=plain",
        "model_alignment_strategy.sft.packing=false",
        "trainer.max_steps=1",
        "exp_manager.explicit_log_dir=run",
    )
    expected = generated_by_pipeline("run/model", "### Instruction\nw7 w8\n\n### Answer\n")
    assert expected != generated_by_pipeline("run/model", "w7 w8")

    def answer_of(source):
        return printed("predict", source, "--text", "w7 w8", *SHORT)

    shutil.copytree("run/model", "copy")
    shutil.copytree("run/checkpoints/step-1", "checkpoint")
    command("export", "checkpoint", "exported")
    for source in ("run", "copy", "exported"):
        assert answer_of(source) == expected

    # An earlier release left the base's template in the model, and the form in the summary.
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        shutil.copy(Path(chat_model, name), "run/model")
    assert answer_of("run") != expected
    Path("run/summary.json").write_text(json.dumps(summary("run") | {"prompt_form": "instruction"}))
    assert answer_of("run") == expected


def written_as_csv(rows):
    path = write_predictions(Path("out.csv"), iter(rows))
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_a_cell_that_a_spreadsheet_would_run_is_quoted(text):
    assert written_as_csv([{"text": text}]) == [["text"], [f"'{text}"]]


@pytest.mark.parametrize("text", ["-1.5", "007", 'a;=1\n"b"'])
def test_any_other_cell_is_written_as_it_is(text):
    assert written_as_csv([{"text": text}]) == [["text"], [text]]


def test_a_column_that_comes_late_is_written_like_the_others():
    header, _first, last = written_as_csv([{"text": "a"}, {"=late": [1, "é"], "text": np.nan}])
    assert header == ["text", "'=late"]
    assert last == ["", '[1, "é"]']


def test_a_file_that_appears_while_predicting_is_kept():
    def rows():
        yield {"text": "a"}
        Path("out.csv").write_text("the user's")
        yield {"text": "b"}

    assert write_predictions(Path("out.csv"), rows()) == Path("out-2.csv")
    assert Path("out.csv").read_text() == "the user's"
    assert Path("out-2.csv").read_text().split() == ['"text"', '"a"', '"b"']


@pytest.mark.slow
def test_a_classifier_from_the_hub_answers_as_in_its_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    text = "What a fine film!"
    [row] = predicted(name, [{"text": text}])
    [expected] = transformers.pipeline("text-classification", name)(text)
    assert row["prediction"] == expected["label"]
    assert row["probability"] == pytest.approx(expected["score"], abs=1e-5)


@pytest.mark.slow
def test_a_tagger_from_the_hub_finds_names():
    [row] = predicted("dslim/bert-base-NER", [{"text": "Wolfgang Amadeus lives in Salzburg"}])
    assert row["prediction"] == ["B-PER", "I-PER", "O", "O", "B-LOC"]


@pytest.mark.slow
def test_a_chat_model_from_the_hub_replies_as_in_its_pipeline():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    questions = ["What is the capital of France?", "Say hello."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    found = predicted(name, [{"messages": chat} for chat in chats], "--max-new-tokens", 16)

    pipeline = transformers.pipeline("text-generation", name, dtype=torch.float32)
    for row, chat in zip(found, chats, strict=True):
        [answer] = pipeline(chat, do_sample=False, max_new_tokens=16)
        reply = answer["generated_text"][-1]
        assert row["prediction"] == reply["content"]
