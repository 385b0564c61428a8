"""For every task, `predict` gives the model the tokens that training does.

The rows are drawn from a seed. Training's side is the sequences of a real run's spec, and
`predict`'s is what reaches the `transformers` model from that run's exported files.
"""

from pathlib import Path

import datasets
import numpy as np
import pytest
from helpers import chat
from helpers.chat import DPO, PLAIN, SFT, TOOLS, assistant, call, read_rows, template, user
from helpers.hf_folders import edited
from helpers.predicting import Fed, exported, fed_to_model, with_json
from helpers.prepared import MASK, read, sequences_of
from helpers.zoo import CLASSES, WORDS, write_rows

from loomtrain.data import IGNORE
from loomtrain.specs.tasks import ALIGNMENT_TASKS, TASKS

ROWS = 12
PIECES = [*WORDS[:20], "w1-w2", "é", "[SEP]", "(", "1996", "NA"]
SPLIT_SPECIAL = "data.split_special_tokens=true"


def sentence(random, longest=24):
    return " ".join(random.choice(PIECES, random.integers(2, longest)))


def saved(rows, suffix, name):
    path = Path(f"{name}.{suffix}")
    if suffix == "jsonl":
        write_rows(path, rows)
    elif suffix == "csv":
        datasets.Dataset.from_list(rows).to_csv(path, sep=";")
    elif suffix == "parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    else:
        path.write_text("\n".join(map(as_conll, rows)), encoding="utf-8")
    return str(path)


def as_conll(row):
    columns = [row["text"].split(), row["label"]] if "label" in row else [row["text"].split()]
    return "".join(" ".join(fields) + "\n" for fields in zip(*columns, strict=True))


def without(rows, *names):
    return [{name: cell for name, cell in row.items() if name not in names} for row in rows]


def trained_on(spec):
    sequences = sequences_of(spec)
    types = [0 * part.tokens if part.types is None else part.types for part in sequences]
    return [
        Fed(part.tokens.tolist(), row.tolist()) for part, row in zip(sequences, types, strict=True)
    ]


# The tasks with labels.

LABELS = {  # from a row's number and its count of words
    "classification": lambda number, words: CLASSES[number % 3],
    "multi_label": lambda number, words: ",".join(CLASSES[: 1 + number % 3]),
    "regression": lambda number, words: number / 4,
    "token_classification": lambda number, words: [CLASSES[word % 3] for word in range(words)],
}
PROBLEM_TYPES = {"multi_label": "multi_label_classification", "regression": "regression"}
PAIRS = "data.text_pair_column=second"
TEXT_CASES = {  # the file's type, the tokenizer's settings, and those of the run
    "texts": ("csv", {}, []),
    "pairs": ("parquet", {}, [PAIRS, SPLIT_SPECIAL]),
    "cut on the left": ("jsonl", {"truncation_side": "left"}, [PAIRS]),
    "token ids": ("jsonl", {}, []),
    "token ids cut on the left": ("jsonl", {"truncation_side": "left"}, []),
}
TAG_CASES = {
    "windows": ("csv", {}, [SPLIT_SPECIAL]),
    "conll": ("txt", {}, []),
    "truncated": ("parquet", {}, ["data.split_long_rows=false"]),
    "cut on the left": ("jsonl", {"truncation_side": "left"}, ["data.split_long_rows=false"]),
    "token ids": ("jsonl", {}, []),
    "token ids cut on the left": (
        "jsonl",
        {"truncation_side": "left"},
        ["data.split_long_rows=false"],
    ),
}
LABELLED_CASES = [
    (task, name) for task in LABELS for name in (TAG_CASES if "token" in task else TEXT_CASES)
]


def labelled_rows(task, as_ids, random):
    rows = []
    for number in range(ROWS):
        text = sentence(random)
        words = len(text.split())
        row = {"text": text, "second": sentence(random, 6), "label": LABELS[task](number, words)}
        if as_ids:
            tokens = [2, *random.integers(5, 40, words).tolist(), 3]
            row = {"input_ids": tokens, "label": row["label"]}
        if as_ids and task == "token_classification":
            row = {
                "input_ids": tokens,
                "labels": [IGNORE, *(np.arange(words) % 3).tolist(), IGNORE],
            }
        rows.append(row)
    return rows


@pytest.mark.parametrize(("task", "name"), LABELLED_CASES)
def test_a_labelled_row_gets_the_tokens_of_its_training(zoo, task, name):
    is_tagging = task == "token_classification"
    suffix, tokenizer_settings, settings = (TAG_CASES if is_tagging else TEXT_CASES)[name]
    random = np.random.default_rng(LABELLED_CASES.index((task, name)))
    rows = labelled_rows(task, name.startswith("token ids"), random)
    model = "bert+tags" if is_tagging else "bert_classes"
    base = edited(zoo, model, problem_type=PROBLEM_TYPES.get(task))
    with_json(base, "tokenizer_config.json", **tokenizer_settings)

    train = saved(rows, suffix, "train")
    run = f"task={task}", f"model.pretrained={base}", "data.seq_length=16"
    spec = read(zoo, model, train, *run, *settings)
    folder = exported(spec, base)

    expected = sorted(trained_on(spec))
    assert max(len(sequence.tokens) for sequence in expected) == 16
    for data in (train, saved(without(rows, "label", "labels"), suffix, "new")):
        assert sorted(fed_to_model(folder, data)) == expected


# Pretraining, in which a document is cut into blocks.


def documents_of(spec):
    """Return the tokens of a run's text, unmasked."""
    rows = spec.data.train
    return np.concatenate([rows[index]["tokens"] for index in range(len(rows))]).tolist()


@pytest.mark.parametrize("settings", [[], [SPLIT_SPECIAL]])
def test_a_text_to_continue_begins_as_a_document_does(zoo, settings):
    rows = [{"text": "w3 [SEP] é w4", "system": "w9"}, {"text": "w1 " * 40}]
    spec = read(zoo, "llama", rows, "data.seq_length=24", *settings)
    folder = exported(spec, zoo.folder("llama"))
    [fed] = fed_to_model(folder, saved(rows[:1], "jsonl", "new"), max_new_tokens=1)
    assert fed.tokens[-1] == 9  # w4
    assert fed.tokens == documents_of(spec)[: len(fed.tokens)]


@pytest.mark.parametrize("settings", [[], [SPLIT_SPECIAL]])
def test_a_text_with_a_mask_has_the_tokens_of_its_document(zoo, settings):
    rows = [{"text": "w3 [SEP] é w7 w4"}, {"text": "w1 " * 40}]
    spec = read(zoo, "bert_masked", rows, "data.seq_length=24", *settings)
    folder = exported(spec, zoo.folder("bert_masked"))
    [fed] = fed_to_model(folder, ["w3 [SEP] é [MASK] w4"])
    masked = [MASK if token == 12 else token for token in documents_of(spec)]  # w7
    assert fed.tokens[-2:] == [9, 3]
    assert fed.tokens == masked[: len(fed.tokens)]


# Fine-tuning.

ORPO = "model_alignment_strategy.orpo={}"
TOOL = {"type": "function", "function": {"name": "f"}}
CALLED = [assistant(None, tool_calls=call("f", '{"x": 1}')), {"role": "tool", "content": "r"}]
SUPERVISED_ROWS = [  # each from a question and an answer
    lambda q, a: {"instruction": q, "response": a},
    lambda q, a: {"question": q, "context": "x", "system": "s", "answer": a},
    lambda q, a: {"instruction": q, "history": [["h", "i"]], "output": a},
]
BARE_ROWS = [
    lambda q, a: {"prompt": q, "completion": a},
    lambda q, a: {"instruction": "unread", "prompt": q, "completion": a},
    lambda q, a: {"input": q, "output": a},
]
CONVERSATIONS = [
    lambda q, a: {"messages": [user("h"), assistant("i"), user(q), assistant(a)], "system": "s"},
    lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    lambda q, a: {"prompt": [user(q)], "completion": [assistant(a)]},
    lambda q, a: {"text": [user(q), assistant(a)]},
]
WITH_TOOLS = [lambda q, a: {"messages": [user(q), *CALLED, assistant(a)], "tools": [TOOL]}]
MARKED_ROWS = [
    lambda q, a: {
        "input_ids": [1, *range(20, 20 + len(q)), 9],
        "labels": [IGNORE] * (len(q) + 1) + [9],
    },
    lambda q, a: {"segments": [{"text": q, "label": False}, {"text": a, "label": True}]},
]
STRING_PAIRS = [
    lambda q, a: {"prompt": q, "chosen": a, "rejected": " z"},
    lambda q, a: {"instruction": "unread", "prompt": q, "chosen": a, "rejected": " z"},
]
WHOLE_PAIRS = [lambda q, a: {"chosen": q + a, "rejected": q + "z"}]
CONVERSATION_PAIRS = [
    lambda q, a: {"prompt": [user(q)], "chosen": [assistant(a)], "rejected": [assistant("z")]},
    lambda q, a: {"chosen": [user(q), assistant(a)], "rejected": [user(q), assistant("z")]},
    lambda q, a: {
        "prompt": q,
        "chosen": [user("h"), assistant("i"), user(q), assistant(a)],
        "rejected": [user("h"), assistant("i"), user(q), assistant("z")],
    },
]
ANY_CHAT = SUPERVISED_ROWS + BARE_ROWS + CONVERSATIONS
DATED = template(start="<s>{{ strftime_now('%d %Y') }}{{ mood }}")
FINE_TUNING_CASES = {  # the method, the rows' forms, the template, and the run's settings
    "chat": (SFT, ANY_CHAT, PLAIN, []),
    "control tokens as text": (SFT, ANY_CHAT, PLAIN, [SPLIT_SPECIAL]),
    "date and variables": (SFT, ANY_CHAT, DATED, ["data.chat_template_kwargs={mood: m}"]),
    "no generation prompt": (SFT, ANY_CHAT, template(prompt=""), []),
    "tools": (SFT, WITH_TOOLS, TOOLS, []),
    "headings": (SFT, SUPERVISED_ROWS, None, []),
    "bare": (SFT, BARE_ROWS, None, []),
    "marked answers": (SFT, MARKED_ROWS, None, []),
    "pairs in a chat": (DPO, STRING_PAIRS + CONVERSATION_PAIRS, PLAIN, []),
    "pairs of whole texts": (DPO, WHOLE_PAIRS, None, []),
    "bare pairs": (ORPO, STRING_PAIRS, None, []),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return chat.make_folders(tmp_path_factory.mktemp("letters"))


def before_last_answer(sequence):
    [without_target] = (sequence.labels[:-1] == IGNORE).nonzero()
    return sequence.tokens[: without_target[-1] + 2].tolist()


@pytest.mark.parametrize("name", FINE_TUNING_CASES)
def test_a_prompt_gets_the_tokens_that_precede_its_answer_in_training(folders, name):
    method, forms, chat_template, settings = FINE_TUNING_CASES[name]
    random = np.random.default_rng(list(FINE_TUNING_CASES).index(name))
    rows = []
    for form in 2 * forms:
        question = "q" + "".join(random.choice(["a", " b", " no", "<end>", "\n", "7"], 5)) + "?"
        rows.append(form(question, "y" * random.integers(1, 4)))
    got = read_rows(folders, rows, *settings, method=method, chat=chat_template, tokenizer="base")
    folder = exported(got.spec, folders / "model")

    sequences = got.sequences if method == SFT else got.sequences[::2]
    fed = fed_to_model(folder, "rows.jsonl", max_new_tokens=1)
    assert sorted(part.tokens for part in fed) == sorted(map(before_last_answer, sequences))


def test_every_task_has_its_cases():
    methods = {case[0].split(".")[1].removesuffix("={}") for case in FINE_TUNING_CASES.values()}
    assert methods == ALIGNMENT_TASKS.keys()
    assert {*LABELS, "causal_lm", "masked_lm"} == TASKS.keys()
