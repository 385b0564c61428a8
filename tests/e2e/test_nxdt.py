"""NxDT's checkpoints, its config files and Megatron's data, against `transformers` and PEFT."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import nxdt_files, oracle
from helpers.indexed import write_indexed
from helpers.nxdt_shards import cut, cut_gpt
from helpers.one_device import inputs_of, run_of
from helpers.oracle import assert_identical, assert_rounding
from helpers.processes import command, metrics
from helpers.zoo import load, write_rows
from omegaconf import OmegaConf
from transformers import AutoConfig, AutoModelForCausalLM

from loomtrain import UserError

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA_KEYS = {
    "intermediate_size": 48,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}
# Each model as `transformers` describes it, and then as Megatron does.
HF_KEYS = {
    "gpt2": {"n_inner": 48, "activation_function": "gelu"},
    "gpt_neox": {
        "intermediate_size": 48,
        "use_parallel_residual": False,
        "rotary_pct": 1.0,
        "rotary_emb_base": 50,
    },
    "llama": LLAMA_KEYS,
    "mistral": LLAMA_KEYS | {"sliding_window": 3},
    "mixtral": LLAMA_KEYS | {"num_local_experts": 3, "num_experts_per_tok": 2},
}
LLAMA_SWITCHES = {
    "activation": "swiglu",
    "normalization": "rmsnorm",
    "position_embedding_type": "rope",
    "has_bias": False,
    "num_kv_heads": 2,
    "share_embeddings_and_output_weights": False,
}
MEGATRON_SWITCHES = {
    "gpt2": {"num_kv_heads": 4},
    "gpt_neox": {
        "position_embedding_type": "rope",
        "position_freq_base": 50,
        "share_embeddings_and_output_weights": False,
    },
    "llama": LLAMA_SWITCHES,
    "mistral": LLAMA_SWITCHES | {"sliding_window_size": 3},
    "mixtral": LLAMA_SWITCHES | {"moe": {"num_experts": 3, "top_k": 2}},
}
END_OF_DOCUMENT = 9
ON_THE_CPU = ("trainer.accelerator=cpu", "compile.enabled=false")


def random_model(config, noise):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():  # zero biases and unit norms would hide mistakes
        parameter.data += noise * torch.randn_like(parameter)
    return model


def model_of_family(family):
    return random_model(AutoConfig.for_model(family, **SIZES, **HF_KEYS[family]), noise=0.3)


def llama(zoo, **changes):
    """Make the zoo's Llama with other sizes, and write its config.json."""
    config = AutoConfig.from_pretrained(zoo.folder("llama"), **changes)
    config.to_json_file("config.json")
    return random_model(config, noise=0.05)


def write_megatron_checkpoint(model):
    folder = Path("start.ckpt").absolute()
    if model.config.model_type.startswith("gpt"):
        cut_gpt(model, folder, tp=2)
    else:
        cut(model, folder, tp=2, pp=2, qkv="megatron")
    return folder


def write_gpt2_tokenizer():
    """Write 40 tokens, which a Megatron file pads to the 64 of `SIZES`."""
    tokens = [chr(ord("A") + number) for number in range(40)]
    tokens[END_OF_DOCUMENT] = "<|endoftext|>"
    Path("vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    Path("merges.txt").write_text("#version: 0.2\n")


# Exporting a checkpoint


@pytest.mark.parametrize(
    ("kv_heads", "arrangement"),
    [
        (2, {"tp": 2, "pp": 2}),
        (2, {"tp": 2, "qkv": "linear", "xser": True}),
        (8, {"tp": 4, "qkv": "fused", "pp": 3}),
        (
            2,
            {
                "tp": 4,
                "qkv": "fused_linear",
                "copies": 2,
                "hardware": "trn1",
                "xser": True,
                "pp": 2,
            },
        ),
        (2, {"tp": 2, "qkv": "linear", "copies": 4, "hardware": "trn1"}),
        (2, {"tp": 8, "qkv": "fused_linear", "copies": 4}),
        (8, {"tp": 2, "qkv": "megatron", "xser": True}),
        (4, {"tp": 2, "qkv": "megatron", "pp": 2}),
    ],
    ids=str,
)
def test_every_arrangement_of_shards_exports_to_the_same_model(
    zoo, tmp_path, kv_heads, arrangement
):
    model = llama(zoo, num_attention_heads=8, num_key_value_heads=kv_heads)
    folder = cut(model, tmp_path / "a.ckpt", **arrangement)
    command("export", folder, "out", "--config", "config.json")
    assert_identical(load("llama", "out").state_dict(), model.state_dict())


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mistral", "mixtral"])
def test_a_megatron_checkpoint_exports_to_the_model_that_its_file_means(family):
    model = model_of_family(family)
    write_gpt2_tokenizer()
    file = nxdt_files.write_megatron_file(MEGATRON_SWITCHES[family])
    output = command("export", write_megatron_checkpoint(model), "out", "--config", file)

    assert "unused" not in output
    exported = AutoModelForCausalLM.from_pretrained("out")
    assert_identical(exported.state_dict(), model.state_dict())
    tokens = torch.arange(3, 19)[None]
    torch.testing.assert_close(exported(tokens).logits, model(tokens).logits)


@pytest.fixture
def hf_mixtral(tmp_path):
    model = model_of_family("mixtral")
    model.config.to_json_file("config.json")
    cut(model, tmp_path / "a.ckpt", tp=4, qkv="fused_linear", copies=2, hardware="trn1", xser=True)
    return model


def test_an_hf_mixtral_checkpoint_exports_to_the_same_model(hf_mixtral):
    command("export", "a.ckpt", "out", "--config", "config.json")
    exported = AutoModelForCausalLM.from_pretrained("out")
    assert_identical(exported.state_dict(), hf_mixtral.state_dict())


def test_a_checkpoint_with_experts_on_several_ranks_is_refused(hf_mixtral):
    shard = Path("a.ckpt/model/dp_rank_00_tp_rank_00_pp_rank_00.pt")
    shard.rename(shard.with_name("dp_rank_00_ep_rank_01_tp_rank_00_pp_rank_00.pt"))
    output = command("export", "a.ckpt", "out", "--config", "config.json", status=2)
    assert "expert parallelism" in output


@pytest.fixture
def diverged_copies(zoo, tmp_path):
    """Write a checkpoint with four different key/value heads, where the zoo's Llama has two."""
    model = llama(zoo, num_key_value_heads=4)
    cut(model, tmp_path / "a.ckpt", tp=4, qkv="fused_linear")
    return model


def test_an_export_keeps_all_copies_of_a_head_that_differ(zoo, diverged_copies):
    output = command("export", "a.ckpt", "out", "--config", zoo.folder("llama") / "config.json")
    assert "all 4 are kept" in output
    assert_identical(load("llama", "out").state_dict(), diverged_copies.state_dict())


def test_training_refuses_copies_of_a_head_that_differ(zoo, diverged_copies):
    with pytest.raises(UserError, match=r"model\.num_kv_heads=4"):
        inputs_of(zoo.config("llama"), *zoo.from_seed("llama"), "model.pretrained=a.ckpt")


# Training from a checkpoint

AFTER_ONE_STEP = "x--step=1-consumed_samples=12.0.ckpt"
RESUME = f"exp_manager.resume_from_checkpoint={AFTER_ONE_STEP}"


class Payload:
    """If it is ever unpickled as code, it leaves a file."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.fixture
def train_from_nxdt(zoo, tmp_path):
    """Write the zoo's Llama as NxDT's checkpoint, and return the command that trains it."""
    folder = cut(load("llama", zoo.folder("llama")), tmp_path / AFTER_ONE_STEP, tp=2, xser=True)
    user_content = {
        "global_step": 1,
        "hyper_parameters": OmegaConf.create({"a": [1]}),
        "loops": [Payload(), torch.ones(1)],
    }
    torch.save(user_content, folder / "user_content.pt")
    return partial(
        command,
        "train",
        zoo.config("llama"),
        *zoo.from_seed("llama"),
        "parallel=pp2",
        "model.optim.sched.name=LinearAnnealingWithWarmUp",
        "exp_manager.explicit_log_dir=run",
    )


@pytest.mark.parametrize(
    ("overrides", "step", "rate"),
    [
        ([RESUME], 2, 8e-4),
        ([RESUME, "model.weight_init_only=true"], 1, 1e-3),
        ([f"model.pretrained={AFTER_ONE_STEP}"], 1, 1e-3),
    ],
    ids=["resume", "weights only", "pretrained"],
)
def test_a_run_starts_from_nxdts_weights_at_the_right_step(
    zoo, train_from_nxdt, overrides, step, rate
):
    output = train_from_nxdt(*overrides)

    first = metrics("run")[0]
    assert (first["global_step"], first["lr"]) == pytest.approx((step, rate))
    rows = zoo.rows("llama")[12 * (step - 1) : 12 * step]
    model = load("llama", zoo.folder("llama"))
    assert_rounding(first["reduced_train_loss"], oracle.mean_loss(model, rows))
    assert ("optimizer state is reset" in output) == (step > 1)
    assert not Path("ran").exists()


def test_code_in_a_shard_is_refused_and_never_run(train_from_nxdt):
    torch.save({"weight": Payload()}, f"{AFTER_ONE_STEP}/model/dp_rank_00_tp_rank_01_pp_rank_00.pt")
    assert "holds more than tensors" in train_from_nxdt(RESUME, status=2)
    assert not Path("ran").exists()


def test_a_checkpoint_that_nxdt_did_not_finish_is_refused(train_from_nxdt):
    Path(AFTER_ONE_STEP, "done").unlink()
    assert "is not complete" in train_from_nxdt(RESUME, status=2)


# Whole files in NxDT's form


def assert_trained_as_torch_does(model, batches):
    """Compare each step's loss and gradient norm, so the second step shows the first's update."""
    adamw = partial(
        torch.optim.AdamW, lr=nxdt_files.LEARNING_RATE, weight_decay=nxdt_files.WEIGHT_DECAY
    )
    expected = oracle.train(model, batches, adamw, clip=nxdt_files.CLIP)
    actual = [(line["reduced_train_loss"], line["gradient_norm"]) for line in metrics("run")]
    assert_rounding(actual, expected)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", []),
        ("llama", ["parallel=cp2", "model.fusions.ring_attention=true"]),
        ("mixtral", ["model.moe={num_experts:3,top_k:2,dropless:true,router_aux_loss_coef:0}"]),
    ],
    ids=["llama", "llama with context parallelism", "mixtral"],
)
def test_an_hf_file_trains_as_torch_does(tmp_path, family, layout):
    config = AutoConfig.for_model(family, **SIZES, **HF_KEYS[family])
    config.max_position_embeddings = 32
    config.to_json_file("config.json")
    model = random_model(config, noise=0.3)
    cut(model, tmp_path / "start.ckpt", tp=2)
    tokens = np.random.default_rng(0).integers(3, 64, size=(8, 19))
    rows = [{"input_ids": row} for row in tokens.tolist()]
    write_rows(Path("rows.jsonl"), rows)

    output = command("train", nxdt_files.write_hf_file(), *ON_THE_CPU, *layout)

    assert output.count("These keys have no effect") == 1
    assert_trained_as_torch_does(model, [rows[:4], rows[4:]])  # NxDT does not shuffle these


@pytest.mark.parametrize("family", MEGATRON_SWITCHES)
def test_a_megatron_file_trains_as_torch_does(family):
    model = model_of_family(family)
    write_megatron_checkpoint(model)
    write_gpt2_tokenizer()
    # Four windows of 16 tokens and the one that follows. They are one batch, in whatever order.
    tokens = np.random.default_rng(0).integers(0, 40, size=4 * 16 + 1)
    write_indexed("corpus", [tokens[:30], tokens[30:]])
    file = nxdt_files.write_megatron_file(MEGATRON_SWITCHES[family])

    output = command("train", file, *ON_THE_CPU)

    assert output.count("These keys have no effect") == 1
    assert AutoConfig.from_pretrained("run/model").model_type == family
    inputs = torch.tensor(tokens[:-1]).view(4, 16)
    targets = torch.tensor(tokens[1:])
    logits = model(inputs).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, targets)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    first = metrics("run")[0]
    assert_rounding(first["reduced_train_loss"], loss)
    assert_rounding(first["gradient_norm"], norm)


def test_an_hf_file_with_lora_trains_an_adapter_that_peft_loads(zoo, tmp_path):
    model = llama(zoo)
    cut(model, tmp_path / "start.ckpt", tp=2)
    rows = [row for row in zoo.rows("llama") if max(row["labels"][1:]) >= 0][:4]
    write_rows(Path("rows.jsonl"), rows)
    lora = {
        "lora_rank": 2,
        "target_modules": ["qkv_proj"],
        "lora_verbose": False,
        "load_lora_from_ckpt": False,
        "save_lora_base": False,
        "merge_lora": True,
        "save_lora_config_adapter": False,
        "merge_sharded_lora": True,
    }
    file = nxdt_files.write_hf_file(
        model_alignment_strategy={"sft": {"packing": False}, "peft": lora}
    )
    tokenizer = f"data.tokenizer.type={zoo.folder('llama')}"
    validation = ("data.val_dir=rows.jsonl", "data.score_trained_rows=true")

    command("train", file, *ON_THE_CPU, tokenizer, *validation, "trainer.limit_val_batches=1.0")

    assert_rounding(metrics("run")[0]["reduced_train_loss"], oracle.mean_loss(model, rows))
    adapted = peft.PeftModel.from_pretrained(model, "run/adapter").eval()
    [validated] = metrics("run", "val_loss")
    assert_rounding(validated["val_loss"], oracle.mean_loss(adapted, rows))


@pytest.mark.slow
def test_a_megatron_file_is_planned_at_full_size():
    sizes = {"num_layers": 24, "hidden_size": 4096, "num_attention_heads": 32}
    file = nxdt_files.write_megatron_file(sizes | {"ffn_hidden_size": 16384, "vocab_size": 50304})
    overrides = (
        "trainer.devices=32",
        "data.global_batch_size=256",
        "model.encoder_seq_length=2048",
    )
    report = json.loads(command("plan", file, *overrides, "--hardware=trn1", "--json"))

    config = transformers.GPT2Config(
        n_layer=24, n_embd=4096, n_head=32, n_positions=2048, vocab_size=50304
    )
    with torch.device("meta"):
        assert report["parameters"] == transformers.GPT2LMHeadModel(config).num_parameters()


# Megatron's data


def on_indexed_data(zoo, *overrides):
    no_rows = ("data.train_dir=null", "data.val_dir=null")
    return (zoo.config("llama"), *no_rows, "data.seq_length=4", *overrides)


def first_tokens(rows):
    return [rows[index]["tokens"][0] for index in range(len(rows))]


@pytest.fixture
def two_corpora():
    write_indexed("a", np.arange(60).reshape(10, 6))
    write_indexed("b", np.full((10, 30), 66))


def test_a_window_predicts_the_token_that_follows_it(zoo, two_corpora):
    spec = inputs_of(*on_indexed_data(zoo, "data.data_prefix=[a]", "data.splits_string=1"))
    [second] = spec.objective.sequences(spec.data.train[1], ())
    assert second.tokens.tolist() == [4, 5, 6, 7]
    assert second.labels.tolist() == [5, 6, 7, 8]


def test_the_splits_are_consecutive_documents(zoo, two_corpora):
    spec = inputs_of(*on_indexed_data(zoo, "data.data_prefix=[a]", "data.splits_string=7,2,1"))
    assert first_tokens(spec.data.train) == list(range(0, 40, 4))
    assert first_tokens(spec.data.validation) == [42, 46]


def test_a_blend_reads_all_of_each_corpus_in_proportion(zoo, two_corpora):
    spec = inputs_of(*on_indexed_data(zoo, "data.data_prefix=[3,a,1,b]", "data.splits_string=1"))
    firsts = first_tokens(spec.data.train)
    assert firsts.count(66) == 74
    assert len(firsts) == 4 * 74
    assert set(firsts) == {*range(0, 56, 4), 66}
    assert 66 in firsts[:20]


def test_a_truncated_file_of_tokens_is_refused(zoo, two_corpora):
    Path("a.bin").write_bytes(Path("a.bin").read_bytes()[:-2])
    with pytest.raises(UserError, match="has 118 bytes, but its index describes 120"):
        inputs_of(*on_indexed_data(zoo, "data.data_prefix=[a]"))


def test_an_index_in_another_format_is_refused(zoo, two_corpora):
    Path("a.idx").write_text("something else")
    with pytest.raises(UserError, match="not a Megatron index"):
        inputs_of(*on_indexed_data(zoo, "data.data_prefix=[a]"))


@pytest.mark.parametrize(
    ("key", "labels", "positions", "lengths"),
    [
        ("eod_mask_loss", [9, -100, 8, 6], [0, 1, 2, 3], [4]),
        ("reset_position_ids", [9, 7, 8, 6], [0, 1, 0, 1], [4]),
        ("reset_attention_mask", [9, 7, 8, 6], [0, 1, 0, 1], [2, 2]),
        ("no_seqlen_plus_one_input_tokens", [9, 7, 8, -100], [0, 1, 2, 3], [4]),
    ],
)
def test_a_key_changes_what_happens_at_an_end(zoo, key, labels, positions, lengths):
    write_indexed("a", [[5, END_OF_DOCUMENT], [7, 8, 6]])
    write_gpt2_tokenizer()
    overrides = (
        "data.data_prefix=[a]",
        "data.splits_string=1",
        "data.micro_batch_size=1",
        "data.tokenizer={vocab_file:vocab.json,merge_file:merges.txt}",
        f"data.{key}=true",
    )
    [batch] = run_of(*on_indexed_data(zoo, *overrides)).training_batch(0)
    assert batch.labels.tolist() == labels
    assert batch.positions.tolist() == positions
    assert batch.lengths == lengths
