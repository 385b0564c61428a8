"""What the manual's examples assume: files, a clone, and tiny models under the Hub's names."""

import csv
import json
import random
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import torch
import transformers
import yaml
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer
from tokenizers.processors import RobertaProcessing

from helpers import nxdt_shards
from helpers.manual import ROOT
from helpers.zoo import write_rows

PROSE = " ".join(" ".join(topics.values()).split())
SENTENCES = sorted({text + "." for text in PROSE.split(". ") if 30 < len(text) < 90})

_VOCABULARY = 512
_SIZES = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
_DECODER = _SIZES | {"bos_token_id": 0, "eos_token_id": 0}
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# These commands need no compiling to show that they work, and it would take most of the time.
_LOOMTRAIN = """case $1 in train | verify | doctor) set -- "$@" compile.enabled=false ;; esac
exec python -m loomtrain "$@"
"""
_TRAIN_SH = f"""[ -n "$COMPILE" ] || set -- "$@" compile.enabled=false
exec {ROOT}/train.sh "$@"
"""
_SKIP_OPTIONS = "while [[ $1 = -* ]]; do shift; done\n"


def publish(hub, folder):
    """Put on the stand-in Hub all that the manual and the recipes name."""
    _publish_models(hub, folder)
    _publish_data(hub, folder)


def furnish(hub_folder):
    """Fill the working directory. Return the folder of programs, which goes first on the path."""
    _write_data()
    shutil.copytree(hub_folder / "HuggingFaceTB/SmolLM2-135M", "base")
    _decoder_tokenizer().save_pretrained("my-tokenizer")
    _write_configs()

    Path("examples").symlink_to(ROOT / "examples")
    Path(".venv").symlink_to(sys.prefix)
    _write_program("train.sh", _TRAIN_SH)
    for script in ("test.sh", "scripts/venv.sh", "scripts/lint.sh", "scripts/simulate_gpus.sh"):
        _write_program(script, f'exec {ROOT}/{script} "$@"\n')
    _write_program("bin/loomtrain", _LOOMTRAIN)
    # A cluster of one node, which runs a job at once.
    _write_program("bin/srun", _SKIP_OPTIONS + 'exec "$@"\n')
    _write_program("bin/sbatch", _SKIP_OPTIONS + 'SLURM_JOB_ID=1 exec bash "$@"\n')
    return Path("bin").absolute()


def _write_program(name, script):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{script}")
    path.chmod(0o755)


def _decoder_tokenizer():
    pieces = ByteLevelBPETokenizer()
    control = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces.train_from_iterator(SENTENCES, _VOCABULARY, special_tokens=control, show_progress=False)
    return _wrapped(pieces, bos_token=control[0], eos_token=control[0])


def _roberta_tokenizer():
    pieces = ByteLevelBPETokenizer()
    control = {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "mask": "<mask>"}
    pieces.train_from_iterator(
        SENTENCES, _VOCABULARY, special_tokens=list(control.values()), show_progress=False
    )
    pieces.post_processor = RobertaProcessing(("</s>", 2), ("<s>", 0))
    return _wrapped(pieces, **{f"{role}_token": token for role, token in control.items()})


def _wrapped(pieces, **special_tokens):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, **special_tokens
    )


def _bert_tokenizer():
    pieces = BertWordPieceTokenizer()
    pieces.train_from_iterator(SENTENCES, _VOCABULARY, show_progress=False)
    return transformers.BertTokenizer(vocab=pieces.get_vocab())


def _publish_models(hub, folder):
    decoder = _decoder_tokenizer()
    chat = _decoder_tokenizer()
    chat.chat_template = _CHAT_TEMPLATE
    bert = _bert_tokenizer()
    grouped = _DECODER | {"num_key_value_heads": 2}
    bert_ids = {"pad_token_id": 0, "cls_token_id": 2, "sep_token_id": 3}
    modernbert = _SIZES | bert_ids | {"bos_token_id": 2, "eos_token_id": 3}
    gpt2 = {name: value for name, value in _DECODER.items() if name != "intermediate_size"}
    models = {
        "HuggingFaceTB/SmolLM2-135M": ("LlamaForCausalLM", grouped, decoder),
        "HuggingFaceTB/SmolLM2-135M-Instruct": ("LlamaForCausalLM", grouped, chat),
        "Qwen/Qwen3-0.6B": ("Qwen3ForCausalLM", grouped | {"head_dim": 8}, chat),
        "bigcode/starcoder2-3b": ("Starcoder2ForCausalLM", grouped, decoder),
        "distilbert/distilgpt2": ("GPT2LMHeadModel", gpt2, decoder),
        "EleutherAI/pythia-70m": ("GPTNeoXForCausalLM", _DECODER, decoder),
        "google-bert/bert-base-uncased": ("BertForMaskedLM", _SIZES, bert),
        "google-bert/bert-base-cased": ("BertForMaskedLM", _SIZES, bert),
        "answerdotai/ModernBERT-base": ("ModernBertForMaskedLM", modernbert, bert),
        "FacebookAI/roberta-base": ("RobertaForMaskedLM", _SIZES, _roberta_tokenizer()),
    }
    torch.manual_seed(0)
    for name, (class_name, settings, tokenizer) in models.items():
        model_class = getattr(transformers, class_name)
        model_class(model_class.config_class(**settings)).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        hub.push(name, folder / name)


def _publish_data(hub, folder):
    def parquet(rows):
        datasets.Dataset.from_list(rows).to_parquet(folder / "rows.parquet")
        return (folder / "rows.parquet").read_bytes()

    def labelled(texts):
        return parquet([{"text": text, "label": row % 2} for row, text in enumerate(texts)])

    splits = {"train": SENTENCES[:40], "validation": SENTENCES[40:50], "test": SENTENCES[50:60]}
    tweets = {f"{split}.parquet": labelled(texts) for split, texts in splits.items()}
    hub.push("datasets/dair-ai/emotion", tweets)
    hub.push("datasets/Yelp/yelp_review_full", tweets)
    dolly = {"train.parquet": parquet(_instructions())}
    hub.push("datasets/databricks/databricks-dolly-15k", dolly)

    subset = {"config_name": "wikitext-2-raw-v1", "data_dir": "raw"}
    wikitext = {"README.md": f"---\n{yaml.safe_dump({'configs': [subset]})}---\n"}
    for split, texts in (("train", SENTENCES[:200]), ("validation", SENTENCES[200:300])):
        wikitext[f"raw/{split}.parquet"] = parquet([{"text": text} for text in texts])
    hub.push("datasets/Salesforce/wikitext", wikitext)


def _instructions():
    return [{"instruction": text, "response": text.split()[0]} for text in SENTENCES[:60]]


def _write_data():
    texts = {"my.txt": 0, "held-out.txt": 1, "corpus/a.txt": 2, "corpus/b.txt": 3}
    for folder in ("corpus", "web", "reviews/data"):
        Path(folder).mkdir(parents=True)
    for name, part in texts.items():
        Path(name).write_text(PROSE[part * 30_000 :][:30_000])
    write_rows(Path("web/a.jsonl"), [{"text": text} for text in SENTENCES[:300]])
    write_rows(Path("instructions.jsonl"), _instructions())

    chance = random.Random(0)
    labelled = [(text, chance.choice(["billing", "bug"])) for text in SENTENCES[:60]]
    _write_table("train.csv", ("text", "label"), labelled[:40])
    _write_table("test.csv", ("text", "label"), labelled[40:])
    _write_table("tickets.csv", ("body", "queue"), labelled)
    _write_table("new.csv", ("text",), [(text,) for text in SENTENCES[60:70]])
    for split, rows in (("train", labelled[:40]), ("test", labelled[40:])):
        reviews = [{"text": text, "label": label} for text, label in rows]
        write_rows(Path(f"reviews/data/{split}.jsonl"), reviews)
    essays = [(text, chance.randint(1, 5), chance.randint(1, 5)) for text in SENTENCES[:40]]
    _write_table("essays.csv", ("text", "grammar", "style"), essays)
    _write_conll("train.conll", SENTENCES[:40])
    _write_conll("dev.conll", SENTENCES[40:50])


def _write_table(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def _write_conll(name, sentences):
    lines = []
    for sentence in sentences:
        for word in filter(str.isalpha, sentence.split()):
            lines.append(f"{word} B-PER" if word.istitle() else f"{word} O")
        lines.append("")
    Path(name).write_text("\n".join(lines))


def _write_configs():
    mine = {
        "trainer": {"max_steps": 4},
        "model": {"pretrained": "base"},
        "data": {"train_dir": "my.txt", "val_fraction": 0.05, "seq_length": 32},
    }
    Path("my.yaml").write_text(yaml.safe_dump(mine))

    # What a user of NxDT brings.
    shutil.copy("base/config.json", "config.json")
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    nxdt_shards.cut(model, Path("x--step=500-consumed_samples=512000.0.ckpt"), tp=2)
    nxdt = {
        "model_source": "hf",
        "trainer": {"devices": 32, "num_nodes": 4, "max_steps": 2, "max_epochs": -1},
        "distributed_strategy": {"tensor_model_parallel_size": 32, "zero1": True},
        "model": {"model_config": "config.json"},
        "data": {"train_dir": "tokens.jsonl", "micro_batch_size": 1, "global_batch_size": 8},
    }
    Path("nxdt.yaml").write_text(yaml.safe_dump(nxdt))
    rows = [json.dumps({"input_ids": list(range(first, first + 16))}) for first in range(32)]
    Path("tokens.jsonl").write_text("\n".join(rows))
