"""The chat template that an export carries. `transformers` is the oracle."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from helpers.chat import DPO, PLAIN, assistant, template, user
from helpers.predicting import fed_to_model
from helpers.zoo import write_rows

from loomtrain import UserError
from loomtrain.data.chat.exported_template import add_trained_template
from loomtrain.data.chat.summary import PromptForm

NO_TEMPLATE = "data.prompt_form=plain"
ADD_BOS = "data.always_add_bos=true"
INSTRUCTION = {"instruction": "a b", "response": "c"}
PROMPT = {"prompt": "a b", "completion": " c"}
PAIR = {"prompt": "a b", "chosen": " c", "rejected": " d"}
EARLIER = {"system": "s", "history": [["q", "r"]]}
EARLIER_MESSAGES = [{"role": "system", "content": "s"}, user("q"), assistant("r")]


@pytest.fixture
def export(folders):
    """Writes the files that a run's checkpoints and exports carry, beside the base's weights."""

    def write(got, name="export"):
        folder = Path(name).absolute()
        for path, content in got.model_files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        for path in ("config.json", "model.safetensors"):
            shutil.copy(folders / "model" / path, folder)
        return folder

    return write


def served(folder, messages, **variables):
    """Return the tokens that a server would give the model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    encoding = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)
    return encoding.input_ids


def last_prompt(got):
    """Return the tokens before the first example's last answer."""
    sequence = got.sequences[0]
    [without_target] = (sequence.labels[:-1] == -100).nonzero()
    last_token = without_target[-1] + 1  # which predicts the answer's first
    return sequence.tokens[: last_token + 1].tolist()


def predicted_from(source, data):
    """Return the tokens that `predict` gives the model for the first row."""
    return fed_to_model(source, data, max_new_tokens=1)[0].tokens


@pytest.mark.parametrize(
    ("tokenizer", "overrides"),
    [("base", []), ("base_no_bos", []), ("base_no_bos", [ADD_BOS]), ("named", [NO_TEMPLATE])],
)
@pytest.mark.parametrize(
    ("row", "messages"),
    [
        (INSTRUCTION, [user("a b")]),
        (EARLIER | INSTRUCTION | {"context": "x"}, [*EARLIER_MESSAGES, user("a b", context="x")]),
        (PROMPT, [user("a b")]),
        (PROMPT | {"prompt": " a"}, [user(" a")]),
        (EARLIER | PROMPT, [*EARLIER_MESSAGES, user("a b")]),
    ],
)
def test_the_exported_template_gives_the_tokens_that_were_trained(
    read, export, tokenizer, overrides, row, messages
):
    got = read(row, *overrides, tokenizer=tokenizer)
    folder = export(got)
    assert served(folder, messages) == last_prompt(got)
    assert served(folder, messages, tools=[{"name": "f"}]) == last_prompt(got)


@pytest.mark.parametrize(
    ("row", "tokenizer", "overrides"),
    [
        (INSTRUCTION, "model", []),
        (INSTRUCTION, "model", [NO_TEMPLATE]),
        (PROMPT, "model", [NO_TEMPLATE]),
        (INSTRUCTION, "base_no_bos", [ADD_BOS]),
    ],
)
def test_predict_asks_a_copy_of_the_model_as_it_was_trained(
    read, export, row, tokenizer, overrides
):
    got = read(row, *overrides, tokenizer=tokenizer)
    folder = export(got)
    assert predicted_from(folder, ["a b"]) == last_prompt(got)
    for column in ("text", "prompt", "instruction"):
        rows = write_rows(Path(f"{column}.jsonl"), [{column: "a b"}])
        assert predicted_from(folder, str(rows)) == last_prompt(got)


WHOLE_TEXTS = [{"text": "a b"}, {"prompt": "", "completion": "a b"}]


def test_whole_texts_leave_the_template_alone(read, export):
    folder = export(read(WHOLE_TEXTS))
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == PLAIN


def test_a_model_trained_on_whole_texts_is_asked_to_continue(read, export):
    got = read(WHOLE_TEXTS)
    assert predicted_from(export(got), ["a"]) == got.tokenizer("a").input_ids


def test_an_export_that_has_its_bases_template_can_be_given_the_trained_one(read, folders):
    trained = last_prompt(read(INSTRUCTION, NO_TEMPLATE))
    shutil.copytree(folders / "named", "export")
    add_trained_template(Path("export"), PromptForm.INSTRUCTION, always_add_bos=False, variables={})
    assert served("export", [user("a b")]) == trained


class TestTheVariablesThatWereTrainedWith:
    @pytest.fixture
    def got(self, read):
        start = "<s>{{ mood }}{% if thinks is not defined or thinks %}!{% endif %}"
        variables = 'data.chat_template_kwargs={"mood": "it\'s", "thinks": false}'
        return read(INSTRUCTION, variables, chat=template(start=start))

    def test_are_the_defaults_of_the_export(self, got, export):
        assert got.texts == ["<s>it's<user>a b<end><assistant>«c<end>»"]
        assert served(export(got), [user("a b")]) == last_prompt(got)

    def test_give_way_to_those_of_the_caller(self, got, export):
        tokens = served(export(got), [user("a")], mood="x", thinks=True)
        assert got.tokenizer.decode(tokens).startswith("<s>x!")

    def test_hold_in_a_second_stage(self, got, export, read):
        assert read(INSTRUCTION, tokenizer=export(got)).tokens == got.tokens


@pytest.mark.parametrize(("tokenizer", "overrides"), [("base", []), ("base_no_bos", [ADD_BOS])])
class TestASecondStage:
    def test_goes_on_under_the_headings_of_the_first(self, read, export, tokenizer, overrides):
        rows = [INSTRUCTION, EARLIER | INSTRUCTION | {"context": "x"}]
        first = read(rows, *overrides, tokenizer=tokenizer)
        folder = export(first)

        rendered = {"prompt": "### Instruction\na b\n\n### Answer\n", "completion": "c"}
        conversation = {"messages": [user("a b"), assistant("c")]}
        second = read([*rows, PROMPT, rendered, conversation], tokenizer=folder)
        assert second.texts == [*first.texts, *[first.texts[0]] * 3]
        assert second.model_files["chat_template.jinja"] == first.model_files["chat_template.jinja"]
        assert read(PAIR, method=DPO, tokenizer=folder).texts[0] == first.texts[0]

    def test_goes_on_bare_if_the_first_was(self, read, export, tokenizer, overrides):
        first = read(PROMPT, *overrides, tokenizer=tokenizer)
        second = read(PAIR, method=DPO, tokenizer=export(first))
        assert second.texts[0] == first.texts[0] == "<s> a b« c</s>»"


def test_the_exported_template_does_not_reach_the_runs_other_data(read):
    held_out = write_rows(Path("held_out.jsonl"), [{"messages": [user("a"), assistant("b")]}])
    with pytest.raises(UserError, match="has no chat template"):
        read(INSTRUCTION, f"data.val_dir={held_out}", tokenizer="base")


MIXED = [INSTRUCTION, PROMPT, INSTRUCTION | {"response": "d"}]


def test_forms_that_no_one_template_writes_are_refused(read):
    refusal = r"2 under ### Instruction headings and 1 bare.*set data\.chat_template"
    with pytest.raises(UserError, match=refusal):
        read(MIXED, tokenizer="base")


def test_such_forms_are_refused_across_sources_too(read):
    paths = [write_rows(Path(f"{number}.jsonl"), [row]) for number, row in enumerate(MIXED)]
    sources = [{"path": str(path), "weight": 1} for path in paths]
    with pytest.raises(UserError, match="only one form"):
        read(MIXED, f"data.train_dir={json.dumps(sources)}", tokenizer="base")


def test_with_plain_the_export_writes_the_commonest_form(read, export):
    got = read(MIXED, NO_TEMPLATE, tokenizer="base")
    assert served(export(got), [user("a b")]) == last_prompt(got)


CHATML = {"heading": "<|im_start|>{{ m.role }}\n", "prompt": "<|im_start|>assistant\n"}


def test_a_template_that_ends_answers_with_a_token_which_the_tokenizer_lacks_is_refused(read):
    with pytest.raises(UserError, match=r"ends answers with <\|im_end\|>, which is no token"):
        read(INSTRUCTION, chat=template(close="<|im_end|>\n", **CHATML))


def test_such_a_template_serves_once_it_ends_them_with_eos(read):
    got = read(INSTRUCTION, chat=template(close="{{ eos_token }}", **CHATML))
    assert got.texts[0].endswith("«c</s>»")
