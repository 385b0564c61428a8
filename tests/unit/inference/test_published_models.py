"""Models as others publish them: classes in capitals, one output, and RoPE that goes by length."""

import json
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from helpers.hf_folders import edited
from helpers.predicting import answering, cells, predicted
from helpers.prepared import column, read, texts, total_loss
from helpers.zoo import write_rows

from loomtrain import UserError, load_config
from loomtrain.interop.hf.tokenizer_files import for_serving
from loomtrain.run.spec import make_run_spec
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head

CAPITALS = ("CONTRADICTION", "NEUTRAL", "ENTAILMENT")
LABELS = ["entailment", "neutral", "contradiction"]


@pytest.fixture
def in_capitals(zoo):
    """A classifier that always answers ENTAILMENT."""
    label2id = {name: index for index, name in enumerate(CAPITALS)}
    id2label = dict(enumerate(CAPITALS))
    return answering(zoo.folder("bert_classes"), [0, 0, 1], id2label=id2label, label2id=label2id)


def class_label_file(names):
    rows = datasets.Dataset.from_list(texts(range(len(names))))
    rows.cast_column("label", datasets.ClassLabel(names=names)).to_parquet("rows.parquet")
    return "rows.parquet"


def scored(zoo, model, rows):
    file = write_rows(Path("val.jsonl"), rows)
    data = "data.train_dir=null", f"data.val_dir={file}"
    config = load_config(zoo.config("bert_classes"), [f"model.pretrained={model}", *data])
    return make_run_spec(replace(config, scored=str(model)))


@pytest.mark.parametrize(("labels", "ids"), [(LABELS, [2, 1, 0]), (LABELS[:2], [2, 1])])
def test_a_head_is_kept_for_its_classes_in_another_case(zoo, in_capitals, labels, ids):
    spec = read(zoo, "bert_classes", texts(labels), f"model.pretrained={in_capitals}")
    assert spec.architecture.labels == CAPITALS
    assert column(spec.data.train, "label") == [[class_id] for class_id in ids]


def test_an_older_run_keeps_the_head_that_it_began_with(zoo, in_capitals):
    overrides = f"model.pretrained={in_capitals}", "data.head_ignores_case=false"
    spec = read(zoo, "bert_classes", texts(LABELS), *overrides)
    assert spec.architecture.labels == tuple(sorted(LABELS))


def test_a_model_is_scored_on_its_classes_in_another_case(zoo, in_capitals):
    spec = scored(zoo, in_capitals, texts(LABELS))
    assert column(spec.data.validation, "label") == [[2], [1], [0]]


def test_predict_knows_its_classes_in_another_case(in_capitals):
    rows = predicted(in_capitals, class_label_file(LABELS))
    assert cells(rows, "correct") == [True, False, False]


def test_predict_names_a_class_that_the_model_lacks(in_capitals, told):
    predicted(in_capitals, class_label_file(["other", "neutral"]))
    assert "no class 'other'" in told()


@pytest.mark.parametrize(("labels", "is_told"), [([2, 0], True), (LABELS, False)])
def test_predict_says_in_which_order_it_reads_numbered_labels(in_capitals, told, labels, is_told):
    predicted(in_capitals, texts(labels))
    assert ("the model's order: CONTRADICTION, NEUTRAL, ENTAILMENT" in told()) == is_told


def test_a_head_with_one_output_is_scored_as_a_regression(zoo):
    reranker = answering(zoo.folder("bert_classes"), [0.5])
    with pytest.raises(UserError, match="task=regression"):
        scored(zoo, reranker, texts([0, 1]))


def test_predictions_near_zero_have_their_correlation_with_standardized_targets(zoo):
    years = np.array([2000, 2001, 2002, 2003])
    predictions = np.array([0.1, 0.3, 0.2, 0.6])
    spec = read(zoo, "bert_masked", texts(years.tolist()), "task=regression")
    outputs = torch.tensor((predictions - years.mean()) / years.std()).float()
    metrics = spec.objective.compute_metrics(total_loss(spec, outputs[:, None]))
    assert metrics["pearson"] == pytest.approx(np.corrcoef(predictions, years)[0, 1], abs=1e-3)


def random_rows(*lengths):
    random = np.random.default_rng(0)
    return [{"input_ids": random.integers(5, 67, length).tolist()} for length in lengths]


@pytest.mark.parametrize("rope", ["longrope", "dynamic"])
def test_an_answer_does_not_depend_on_a_longer_prompt_beside_it(zoo, rope):
    folder = zoo.folder("phi3+lm")  # which changes its table after 12 tokens
    if rope == "dynamic":
        dynamic = {"rope_type": "dynamic", "factor": 1000.0, "rope_theta": 10.0}
        folder = edited(zoo, "llama", rope_parameters=dynamic, max_position_embeddings=12)
    rows = random_rows(11, 3, 4, 4, 5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    expected = []
    for row in rows:
        prompt = torch.tensor([row["input_ids"]])
        written = model.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :].tolist()
        answer = [token for token in written if token != model.generation_config.eos_token_id]
        expected.append(tokenizer.decode(answer))
    assert cells(predicted(folder, rows, max_new_tokens=6), "prediction") == expected


def test_a_probability_does_not_depend_on_a_longer_text_beside_it(zoo):
    folder = zoo.folder("phi3+classes")
    rows = random_rows(13, 12, 5)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    alone = [model(torch.tensor([row["input_ids"]])).logits.softmax(1).max().item() for row in rows]
    assert cells(predicted(folder, rows), "probability") == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize(("head", "length"), [(Head.CLASSIFICATION, 10), (Head.LM, 22)])
def test_tokenizer_json_does_not_keep_the_lengths_of_its_base(zoo, head, length):
    folder = zoo.folder("bert_classes")
    base = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    base.enable_truncation(5)
    base.enable_padding(length=30)
    files = {
        "tokenizer.json": base.to_str().encode(),
        "tokenizer_config.json": json.dumps({"model_max_length": 10}).encode(),
    }
    architecture = Architecture(json.loads((folder / "config.json").read_text()), checked=False)

    exported = for_serving(files, architecture, head)["tokenizer.json"]
    assert len(tokenizers.Tokenizer.from_buffer(exported).encode("w1 " * 20)) == length
