"""Compare loomtrain with Hugging Face's `Trainer` on one GPU, in bf16 and with no network.

    python benchmarks/offline.py [--only qwen classes]

It trains the shapes of Qwen2.5-1.5B and Llama-3.2-1B, and the workloads of versus_trainer.py, with
random weights and words. Without a GPU it trains small models on the CPU, which shows only that it
works.
"""

import math
import os
import random
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import tokenizers
import torch
import torch.utils.benchmark
import transformers
from common import BF16, machine, new_parser, scratch, write_jsonl
from report import Comparison, table
from turns import straight_through, training
from versus_trainer import Contest
from workloads import DECODERS, WORKLOADS, Workload

ROUNDS = 3
LONG = 4096

# In the order of their ids.
SPECIAL_TOKENS = {
    "bos_token": "<s>",
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}
SPECIAL_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}

SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_key_value_heads": 8,
    "max_position_embeddings": LONG,
    "tie_word_embeddings": True,
}
QWEN_1_5B = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
ROBERTA = {"vocab_size": 50265, "max_position_embeddings": 514, "type_vocab_size": 1}
SIZES_ON_CPU = {
    "vocab_size": 2048,
    "hidden_size": 144,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
}


@dataclass(frozen=True)
class StandIn:
    """A model with random weights, which takes the place of a workload's pretrained one."""

    title: str
    workload: Workload
    model_class: type[transformers.PreTrainedModel]
    sizes: dict  # those that differ from the class's defaults
    batch_on_gpu: int
    overrides: tuple[str, ...] = ()
    micro_batches: int = 1  # in a batch
    peer_modes: tuple[str, ...] = ("eager",)  # the quickest counts


STAND_INS = {
    "qwen": StandIn(
        "Qwen2.5, blocks of 1,024",
        WORKLOADS["llama"],
        transformers.Qwen2ForCausalLM,
        QWEN_1_5B,
        batch_on_gpu=32,
        micro_batches=4,
        peer_modes=("eager", "compiled"),
    ),
    "llama_1b": StandIn(
        f"Llama, blocks of {LONG:,}",
        replace(WORKLOADS["llama"], block_length=LONG),
        transformers.LlamaForCausalLM,
        LLAMA_1B,
        batch_on_gpu=2,
        overrides=(f"data.seq_length={LONG}",),
    ),
    "llama": StandIn(
        "Llama, blocks of 1,024",
        WORKLOADS["llama"],
        transformers.LlamaForCausalLM,
        SMOLLM2,
        batch_on_gpu=8,
    ),
    "classes": StandIn(
        "BERT classes, ragged", WORKLOADS["classes"], transformers.BertModel, {}, batch_on_gpu=128
    ),
    "lora": StandIn(
        "Llama LoRA, ragged",
        WORKLOADS["lora"],
        transformers.LlamaForCausalLM,
        SMOLLM2,
        batch_on_gpu=16,
    ),
    "masked": StandIn(
        "RoBERTa masked LM, blocks of 512",
        WORKLOADS["masked"],
        transformers.RobertaForMaskedLM,
        ROBERTA,
        batch_on_gpu=32,
    ),
}


def save_stand_in(stand_in: StandIn, device: str, folder: Path) -> Workload:
    """Save the model and a tokenizer for it, and return the workload that trains them."""
    settings = stand_in.sizes | SPECIAL_IDS
    batch = stand_in.batch_on_gpu
    if device == "cpu":
        settings |= SIZES_ON_CPU
        batch = 2 * stand_in.micro_batches

    model = stand_in.model_class(stand_in.model_class.config_class(**settings))
    model.save_pretrained(folder)
    tokenizer_of_numbers(model.config).save_pretrained(folder)
    title = f"{stand_in.title}, {model.num_parameters() / 1e6:.0f}M weights, batch {batch}"
    micro_batch = batch // stand_in.micro_batches
    return replace(
        stand_in.workload, title=title, model=str(folder), batch=batch, peer_micro_batch=micro_batch
    )


def tokenizer_of_numbers(config: transformers.PretrainedConfig) -> transformers.PreTrainedTokenizer:
    """Return a tokenizer whose words are "0", "1" and so on, enough to fill the vocabulary."""
    numbers = range(config.vocab_size - len(SPECIAL_TOKENS))
    words = [*SPECIAL_TOKENS.values(), *map(str, numbers)]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if config.model_type not in DECODERS:
        backend.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 0))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, cls_token="<s>", sep_token="</s>", **SPECIAL_TOKENS
    )


def write_random_rows(path: Path, count: int) -> None:
    """Write rows with every workload's columns.

    A text has about 20 words, and a question or an answer about 80.
    """
    generator = random.Random(0)

    def random_text(log_median: float, spread: float) -> str:
        length = 2 + int(generator.lognormvariate(log_median, spread))
        longest = int(6 * math.exp(log_median))
        numbers = generator.choices(range(2000), k=min(length, longest))
        return " ".join(map(str, numbers))

    def random_row(index: int) -> dict:
        return {
            "text": random_text(log_median=3, spread=0.5) + "\n",
            "label": f"class {index % 6}",
            "context": "",
            "instruction": random_text(log_median=4, spread=1),
            "response": random_text(log_median=4, spread=1),
        }

    write_jsonl(path, map(random_row, range(count)))


def compare(stand_in: StandIn, device: str, folder: Path) -> Comparison:
    on_gpu = device == "cuda"
    workload = save_stand_in(stand_in, device, folder / "model")
    steps = 10 if on_gpu else 2

    source = folder / "source.jsonl"
    if workload.ragged:
        write_random_rows(source, 60 * workload.batch)  # more than the pool that is sorted
    else:
        write_random_rows(source, 240 * workload.batch * (1 + steps))  # 240 fill the longest block
    contest = Contest(workload, workload.schedule(str(source), steps), ROUNDS)

    own_command = training(
        *contest.words(folder),
        f"model.pretrained={workload.model}",
        f"data.micro_batch_size={workload.peer_micro_batch}",
        "trainer.devices=1",
        f"trainer.accelerator={device}",
        f"compile.enabled={on_gpu}",
        "exp_manager.create_tensorboard_logger=false",
        BF16,
        *stand_in.overrides,
    )
    own = straight_through(folder, own_command)
    print(own.output)  # it tells if compiling failed
    own_steps = own.run.steps()
    speed = median(step["tokens_per_second"] for step in own_steps)
    print(f"Tokens a second, {workload.title}: {speed:,.0f}", flush=True)
    if "mfu" in own_steps[-1]:
        print(f"MFU, {workload.title}: {median(step['mfu'] for step in own_steps):.0%}")

    # Each result is printed as it comes, since time may run out while the peer compiles.
    comparisons = []
    for mode in stand_in.peer_modes if on_gpu else ["eager"]:
        peer = straight_through(folder, contest.peer_command(mode, bf16=True, device=device))
        comparisons.append(contest.compare(own, peer, mode))
    return min(comparisons, key=lambda comparison: comparison.speed)


def matmul_peak(device: str) -> float:
    """Measure the FLOP/s of a large square product in bf16."""
    size = 8192 if device == "cuda" else 1024
    square = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    timer = torch.utils.benchmark.Timer(
        "square @ square", globals={"square": square}, num_threads=torch.get_num_threads()
    )
    return 2 * size**3 / timer.timeit(10).mean


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=STAND_INS, default=list(STAND_INS))
    arguments = parser.parse_args()

    # Trainer would spread its batch over all of the GPUs.
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus[0]
    device = "cuda" if torch.cuda.is_available() else "cpu"

    comparisons = []
    for name in arguments.only:
        with scratch() as folder:
            os.environ["LOOMTRAIN_CACHE"] = str(folder / "cache")
            comparisons.append(compare(STAND_INS[name], device, folder))

    peak_flops = matmul_peak(device)
    hardware = machine()
    if device == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, {hardware}"
    print(table(comparisons, peak_flops))
    print(f"\nIn bf16 on {hardware}. The matmul peak is {peak_flops / 1e12:.3g} TFLOP/s.")


if __name__ == "__main__":
    main()
