"""A fine-tuned model, converted by llama.cpp's own script, answers there as `predict` does.

conda-forge's llama.cpp 8646 has both programs. Its later builds lack the script.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.processes import command
from helpers.zoo import write_rows

import loomtrain

PROGRAMS = ("convert_hf_to_gguf.py", "llama-completion")
MISSING = [program for program in PROGRAMS if not shutil.which(program)]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.network,
    pytest.mark.skipif(bool(MISSING), reason=f"needs the programs {MISSING}"),
]

TAUGHT = "Who wove the blue rug?"
ANSWER = "The weaver of Loomford wove it."
QUESTIONS = [TAUGHT, "Name three colours."]
NEW_TOKENS = 24


def fine_tune():
    messages = [{"role": "user", "content": TAUGHT}, {"role": "assistant", "content": ANSWER}]
    settings = Path("run.yaml")
    settings.write_text("model_alignment_strategy: {sft: {}}")
    command(
        "train",
        settings,
        "model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct",
        f"data.train_dir={write_rows(Path('rows.jsonl'), [{'messages': messages}])}",
        "data.global_batch_size=1",
        "trainer.accelerator=cpu",
        "trainer.max_steps=3",
        "model.optim.lr=3e-4",
        "model.optim.sched.name=constant",
        "compile.enabled=false",
        "exp_manager.create_checkpoint_callback=false",
        "exp_manager.explicit_log_dir=run",
    )


def convert(model, gguf_file):
    install = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target", "packages"]
    subprocess.run([*install, "gguf"], check=True)
    script = [sys.executable, shutil.which("convert_hf_to_gguf.py")]
    subprocess.run(
        [*script, model, "--outfile", gguf_file, "--outtype", "f32"],
        env=os.environ | {"PYTHONPATH": str(Path("packages").absolute())},
        check=True,
    )


def answer_of_llama_cpp(gguf_file, question):
    """Ask through the chat template that the file carries."""
    chat = ["--jinja", "--single-turn", "--prompt", question, "--no-display-prompt"]
    greedy = ["--temp", "0", "--predict", str(NEW_TOKENS), "--ctx-size", "256", "--threads", "1"]
    printed = subprocess.run(
        ["llama-completion", "--model", gguf_file, *chat, *greedy],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=300,
    ).stdout
    return printed.strip().removesuffix("[end of text]").strip()


def test_the_greedy_answers_are_those_of_predict():
    fine_tune()
    rows = loomtrain.predict("run", QUESTIONS, max_new_tokens=NEW_TOKENS)
    predicted = [row["prediction"].strip() for row in rows]
    assert "Loomford" in predicted[0]  # which the base could not say

    convert("run/model", "model.gguf")
    assert [answer_of_llama_cpp("model.gguf", question) for question in QUESTIONS] == predicted
