"""What the `transformers` that runs this makes of some exports. It imports nothing of loomtrain.

python read_exports.py FOLDER writes FOLDER/results.json, for each export in FOLDER's subfolders.
"""

import json
import sys
import traceback
from pathlib import Path

import peft
import torch
import transformers

TOKENS = [[2, 17, 40, 9, 9, 33, 61, 5, 28, 50, 12, 44, 7, 21, 58, 36, 3]]
TEXTS = [
    "The tea is in the teapot, isn't it? That's 1,024.50!",
    " def f(x):\n    return x\t# two  spaces\n\n",
    "Café naïve Straße, привет, 你好 🙂",
]
CHAT = [{"role": "user", "content": "Hello there"}]


def model_results(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, config.architectures[0])
    options = {"dtype": "auto", "attn_implementation": "eager", "output_loading_info": True}
    model, report = model_class.from_pretrained(folder, **options)
    dtype = str(model.dtype)
    with torch.no_grad():
        logits = model.float().eval()(torch.tensor(TOKENS)).logits[0]
    unmatched = [*report["missing_keys"], *report["unexpected_keys"]]
    return {"dtype": dtype, "logits": logits.tolist(), "unmatched": unmatched}


def adapter_results(folder):
    config = transformers.AutoConfig.from_pretrained(folder / "model_config.json")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", config=config)
    model = peft.PeftModel.from_pretrained(base, folder)
    with torch.no_grad():
        return {"logits": model(torch.tensor(TOKENS)).logits[0].tolist()}


def tokenizer_results(tokenizer):
    with_special_tokens = " a ".join(sorted(tokenizer.all_special_tokens)) + " b"
    texts = [*TEXTS, with_special_tokens]
    tokens = tokenizer(texts)["input_ids"]
    results = {
        "size": len(tokenizer),
        "tokens": tokens,
        "pairs": tokenizer(TEXTS, TEXTS)["input_ids"],
        "truncated": tokenizer(texts, truncation=True, max_length=6)["input_ids"],
        "decoded": tokenizer.batch_decode(tokens, skip_special_tokens=True),
        "special": sorted(tokenizer.all_special_ids),
        "roles": [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.mask_token_id],
        "padding_side": tokenizer.padding_side,
    }
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)
        results["chat"] = prompt["input_ids"]
    return results


def exported_tokenizer_results(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer_results(tokenizer) | {"batch": dict(tokenizer(TEXTS, padding=True))}


def main(root):
    results = {"version": transformers.__version__}
    readers = {
        "models": model_results,
        "adapters": adapter_results,
        "tokenizers": exported_tokenizer_results,
    }
    for kind, read in readers.items():
        results[kind] = {}
        for folder in (root / kind).iterdir():
            try:
                results[kind][folder.name] = read(folder)
            except Exception:  # which fails only this folder's test
                results[kind][folder.name] = {"error": traceback.format_exc()}
    (root / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
