"""A run's export, moved elsewhere and loaded as the docs say, gives the run's own results.

There is a case for every family, task and kind of adapter, each on a base whose traits are drawn
from a seed. By default, a sample runs that covers every family and every pair of the other choices.
"""

import itertools
import random
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from helpers.bases import NEW_TOKENS, Base
from helpers.exporting import (
    checkpoint_of,
    export_both,
    load_adapter,
    load_model,
    logits_at_labels,
    own_logits,
)
from helpers.one_device import run_of
from helpers.oracle import assert_rounding
from helpers.zoo import write_rows

from loomtrain.interop.hf.head_units import BIAS, in_users_units
from loomtrain.specs.families import FAMILIES
from loomtrain.specs.families.family import Head
from loomtrain.specs.tasks import ALIGNMENT_TASKS, TASKS

ALL_TASKS = TASKS | ALIGNMENT_TASKS
ADAPTERS = {
    "none": None,
    "default": {},
    "all-linear": {"target_modules": "all-linear", "lora_bias": "lora_only"},
    "all-biases": {"lora_bias": "all"},
    "whole-modules": {},  # see `whole_modules`
    "nothing-whole": {"modules_to_save": []},  # so new weights are frozen
}
TRAITS = {
    "tied": (False, True),
    "tokenizer": ("bytes", "words"),
    "pad": ("own", "missing", "added"),
    "new_tokens": (False, True),
    "names": ("disk", "memory"),
    "leftovers": (False, True),
}
PROBLEM_TYPES = {"regression": "regression", "multi_label": "multi_label_classification"}


@dataclass(frozen=True)
class Case:
    base: Base
    task: str
    adapter: str

    def __str__(self):
        traits = [name if value is True else value for name, value in asdict(self.base).items()]
        family, *others = filter(None, traits)
        return " ".join([family, self.task, self.adapter, *others])

    def covers(self):
        """Return the choices, and the pairs of choices, that a sample is to have."""
        choices = asdict(self.base) | {"head": self.kind_of_head, "adapter": self.adapter}
        family = choices.pop("family")
        pairs = itertools.combinations(choices.items(), 2)
        return {family, self.task, *pairs}

    @property
    def kind_of_head(self):
        return ALL_TASKS[self.task].head, FAMILIES[self.base.family].causal


def every_case():
    for family, task, adapter in itertools.product(FAMILIES.values(), ALL_TASKS.values(), ADAPTERS):
        if task.head in family.heads and task.causal in (None, family.causal):
            draw = random.Random(f"{family.model_type} {task.name} {adapter}")
            traits = {name: draw.choice(values) for name, values in TRAITS.items()}
            yield Case(Base(family.model_type, **traits), task.name, adapter)


def covering_sample(cases):
    covered_by = {case: case.covers() for case in cases}
    wanted = set().union(*covered_by.values())
    sample = []
    while wanted:
        best = max(cases, key=lambda case: len(covered_by[case] & wanted))
        wanted -= covered_by[best]
        sample.append(best)
    return sample


# Where a family's tensors have two namings, these meet both whatever is drawn.
CHOSEN_CASES = [
    Case(Base("gpt_neox", names="memory"), "causal_lm", "whole-modules"),
    Case(Base("gpt_neox", new_tokens=True), "sft", "default"),
    Case(Base("mixtral", names="memory", leftovers=True), "sft", "whole-modules"),
    Case(Base("qwen3_moe", names="memory"), "causal_lm", "all-linear"),
]


def cases():
    drawn = list(every_case())
    sample = [*CHOSEN_CASES, *covering_sample(drawn)]
    for case in dict.fromkeys([*sample, *drawn]):
        yield pytest.param(case, id=str(case), marks=[] if case in sample else [pytest.mark.slow])


def texts_for(case):
    """Return texts of different lengths."""
    texts = ["w1 w2 w3 w4 w5 w6", "w7 w8", "w9 w3 w1 w7", "w2 w2 w5"]
    if case.base.new_tokens:
        texts[2] = f"w9 {NEW_TOKENS[0]} w1 {NEW_TOKENS[1]}"
    return texts


def row_for(task, number, text):
    if task == "sft":
        return {"prompt": text, "completion": " w4 w5"}
    if task in ("dpo", "orpo"):
        return {"prompt": text, "chosen": " w4 w5", "rejected": " w6"}
    if task == "token_classification":
        words = text.split()
        return {"tokens": words, "label": ["xyz"[place % 3] for place in range(len(words))]}
    labels = {
        "classification": "xyz"[number % 3],
        "multi_label": ["x", "y", "z"][: 1 + number % 3],
        "regression": 3.5 + number,
    }
    return {"text": text, "label": labels[task]} if task in labels else {"text": text}


def whole_modules(case):
    """Return a module of each kind, by the name that it has in a loaded model."""
    family = FAMILIES[case.base.family]
    modules = ["embed.tokens", "blocks.*.mlp_norm"]
    if "olmo" in family.model_type and family.model_type != "olmoe":
        modules[1] = "blocks.*.after_mlp.norm"
    names = [family.module(module).rpartition("*.")[2] for module in modules]
    if "blocks.*.mlp.router" in family.modules:
        names.append("mlp.gate")
    if family.causal and ALL_TASKS[case.task].head is Head.LM:
        names.append("lm_head")
    return names


def write_config(case):
    rows = [row_for(case.task, number, text) for number, text in enumerate(texts_for(case))]
    settings = {
        "trainer": {"accelerator": "cpu", "max_steps": 2},
        "data": {
            "train_dir": str(write_rows(Path("rows.jsonl"), rows)),
            "global_batch_size": 4,
            "micro_batch_size": 4,
        },
        "model": {"pretrained": "base", "optim": {"lr": 1e-2, "sched": {"name": "constant"}}},
        "model_alignment_strategy": {},
        "precision": {"type": "fp32"},
        "compile": {"enabled": False},
    }
    if case.task in ALIGNMENT_TASKS:
        settings["model_alignment_strategy"][case.task] = {}
    else:
        settings["task"] = case.task
    if case.task in ("causal_lm", "masked_lm"):
        settings["data"] |= {"seq_length": 16}
    if case.task == "masked_lm":
        settings["data"] |= {"mask_probability": 0.6}
    if case.adapter != "none":
        adapter = {"lora_rank": 2, **ADAPTERS[case.adapter]}
        if case.adapter == "whole-modules":
            adapter["modules_to_save"] = whole_modules(case)
        settings["model_alignment_strategy"]["peft"] = adapter
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    return "run.yaml"


def auto_class_of(run):
    if run.spec.head is not Head.LM:
        return getattr(transformers, f"AutoModelFor{run.spec.head.value}")
    if run.spec.architecture.causal:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForMaskedLM


def alone_and_in_a_batch(model, tokenizer, texts, **options):
    """Yield each text's number, tokens and logits without their padding, twice."""
    for numbers in [*([number] for number in range(len(texts))), range(len(texts))]:
        batch = [texts[number] for number in numbers]
        inputs = tokenizer(batch, padding=len(batch) > 1, return_tensors="pt", **options)
        logits = model(**inputs).logits
        for place, number in enumerate(numbers):
            is_real = inputs["attention_mask"][place].bool()
            own = logits[place][is_real] if logits.ndim == 3 else logits[place][None]
            yield number, inputs["input_ids"][place][is_real].tolist(), own


def trained_sequence(run, number):
    [sequence, *_] = run.spec.objective.sequences(run.spec.data.train[number], (0, 0, number))
    return sequence


def assert_labels_alike(run, model, tokenizer, texts):
    scale = run.spec.data.choices.target_scale
    found = []
    expected = []
    for number, tokens, logits in alone_and_in_a_batch(model, tokenizer, texts):
        sequence = trained_sequence(run, number)
        assert tokens == sequence.tokens.tolist()
        expected.append(in_users_units(BIAS, logits_at_labels(run, sequence), scale))
        if run.spec.head is Head.TOKEN_CLASSIFICATION:
            logits = logits[sequence.labels != -100]
        found.append(logits)
        if logits.numel() > 1:
            assert_rounding(logits, expected[-1], texts[number])
    # A regression's one number for a text may lie near zero, so its scale is that of all texts.
    assert_rounding(torch.cat(found), torch.cat(expected))

    assert tuple(model.config.id2label.values()) == run.spec.architecture.labels
    if run.spec.task.name in PROBLEM_TYPES:  # a pipeline goes by it
        assert model.config.problem_type == PROBLEM_TYPES[run.spec.task.name]


def assert_scores_alike(run, model, tokenizer, texts):
    answers = alone_and_in_a_batch(model, tokenizer, texts, padding_side="right")
    for number, tokens, logits in answers:
        assert tokens == run.spec.tokenizer.hf(texts[number])["input_ids"]
        assert_rounding(logits, own_logits(run, tokens), texts[number])


def prompts_for(run, tokenizer, texts):
    """Tokenize a batch to generate from. A fine-tuned model is asked as it was in training."""
    padding = {"padding": True, "return_tensors": "pt"}
    tokenizer.padding_side = "left"
    if run.spec.task.name not in ALIGNMENT_TASKS:
        return tokenizer(texts, **padding)

    chats = [[{"role": "user", "content": text}] for text in texts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, return_dict=True, **padding
    )
    for number, is_real in enumerate(inputs["attention_mask"].bool()):
        prompt = inputs["input_ids"][number][is_real].tolist()
        assert prompt == trained_sequence(run, number).tokens[: len(prompt)].tolist()
    return inputs


def assert_generates_alike(run, model, tokenizer, texts):
    inputs = prompts_for(run, tokenizer, texts)
    generated = model.generate(
        **inputs,
        max_new_tokens=3,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits = torch.stack(generated.logits, dim=1)  # [texts, new tokens, vocabulary]
    prompt_length = inputs["input_ids"].shape[1]
    for number, is_real in enumerate(inputs["attention_mask"].bool()):
        prompt = inputs["input_ids"][number][is_real].tolist()
        answer = generated.sequences[number, prompt_length:].tolist()
        expected = own_logits(run, prompt + answer[:-1])[len(prompt) - 1 :]
        assert_rounding(logits[number], expected, texts[number])
    assert tokenizer.eos_token_id in torch.tensor(model.generation_config.eos_token_id)


def assert_alike(run, model, tokenizer, texts):
    with torch.no_grad():
        if run.spec.head is not Head.LM:
            assert_labels_alike(run, model, tokenizer, texts)
            return
        assert_scores_alike(run, model, tokenizer, texts)
        if run.spec.architecture.causal:
            assert_generates_alike(run, model, tokenizer, texts)


@pytest.mark.parametrize("case", list(cases()))
def test_an_export_gives_the_run_s_results(case):
    case.base.save("base")
    run = run_of(write_config(case))
    export_both(checkpoint_of(run, steps=2), "run")
    shutil.move("run", "elsewhere")
    shutil.move("base", "other-base")

    auto_class = auto_class_of(run)
    texts = texts_for(case)
    assert_alike(run, *load_model(auto_class, "elsewhere/model"), texts)
    if case.adapter != "none":
        assert_alike(run, *load_adapter(auto_class, "elsewhere/adapter", "other-base"), texts)
