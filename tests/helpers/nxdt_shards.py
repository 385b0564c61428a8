"""Cuts a `transformers` Llama, Mistral, Mixtral or GPT into the files that NxDT would write."""

import sys
import types
from unittest import mock

import torch


def cut(
    model,
    folder,
    *,
    tp,
    pp=1,
    qkv="split",
    copies=1,
    hardware="trn2",
    xser=False,
    by_head=True,
    trained=True,
):
    """Without `by_head`, Megatron's fused projections lie as NxD's converter writes them."""
    is_megatron = qkv.startswith("megatron")
    config, whole = model.config, model.state_dict()
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    size = config.head_dim or config.hidden_size // heads
    group = heads // (kv_heads * copies)
    if hardware == "trn1":
        kv_order = [head for _ in range(copies) for head in range(kv_heads)]
        query_order = [
            (k * copies + c) * group + j
            for c in range(copies)
            for k in range(kv_heads)
            for j in range(group)
        ]
    elif hardware == "trn2 converter":
        kv_order = [head for _ in range(copies) for head in range(kv_heads)]
        query_order = list(range(heads))
    else:
        kv_order, query_order = (
            [head for head in range(kv_heads) for _ in range(copies)],
            list(range(heads)),
        )

    def of_heads(matrix, order, rank):
        return [
            matrix[head * size : (head + 1) * size]
            for head in order[rank * len(order) // tp : (rank + 1) * len(order) // tp]
        ]

    def layer(number, rank):
        def weight(name):
            return whole[f"model.layers.{number}.{name}.weight"]

        q = of_heads(weight("self_attn.q_proj"), query_order, rank)
        k, v = (of_heads(weight(f"self_attn.{name}_proj"), kv_order, rank) for name in "kv")
        out = torch.cat(of_heads(weight("self_attn.o_proj").T, query_order, rank)).T
        if config.model_type == "mixtral":
            experts, moe = (
                model.model.layers[number].mlp.experts,
                "mlp.moe" if is_megatron else "mlp",
            )
            halves = [
                [half.chunk(tp)[rank] for half in each.chunk(2)]
                for each in experts.gate_up_proj.data
            ]
            mlp = {
                f"{moe}.router.linear_router.weight": weight("mlp.gate"),
                f"{moe}.expert_mlps.mlp_op.gate_up_proj.weight": torch.stack(
                    [torch.cat(each).T for each in halves]
                ),
                f"{moe}.expert_mlps.mlp_op.down_proj.weight": torch.stack(
                    [each.T.chunk(tp)[rank] for each in experts.down_proj.data]
                ),
            }
        else:
            first, second = (
                ("dense_h_to_4h", "dense_4h_to_h") if is_megatron else ("gate_up_proj", "down_proj")
            )
            mlp = {
                f"mlp.{first}.weight": torch.cat(
                    [weight(f"mlp.{name}_proj").chunk(tp)[rank] for name in ("gate", "up")]
                ),
                f"mlp.{second}.weight": weight("mlp.down_proj").chunk(tp, 1)[rank],
            }
        norms = {
            f"{name}.weight": weight(name)
            for name in ("input_layernorm", "post_attention_layernorm")
        }
        if is_megatron:
            mixed = (
                {"query_key_value": zip(q, k, v, strict=False)}
                if heads == kv_heads
                else {"query": zip(q), "key_value": zip(k, v, strict=True)}
            )
            if not by_head:
                mixed = {"query": [q], "key_value": [k, v]}
                if heads == kv_heads or qkv == "megatron_fused":
                    mixed = {"query_key_value": [q, k, v]}
            parts = {
                f"self_attention.{name}.weight": torch.cat([each for head in rows for each in head])
                for name, rows in mixed.items()
            }
            parts |= {"self_attention.dense.weight": out, **mlp}
            return {
                f"language_model.encoder.layers.{number}.{name}": each
                for name, each in (parts | norms).items()
            }
        attention = {
            "split": {"q_proj.weight": q, "k_proj.weight": k, "v_proj.weight": v},
            "linear": {"qkv_proj.weight_q": q, "qkv_proj.weight_k": k, "qkv_proj.weight_v": v},
            "fused_linear": {"qkv_proj.weight_qkv": q + k + v},
            "fused": {"qkv_proj.weight": q + k + v},
        }[qkv]
        parts = {f"self_attn.{name}": torch.cat(rows) for name, rows in attention.items()}
        parts |= {"self_attn.o_proj.weight": out, **mlp}
        return {f"model.layers.{number}.{name}": each for name, each in (parts | norms).items()}

    def rows(name, rank):
        return torch.nn.functional.pad(whole[name], (0, 0, 0, -config.vocab_size % tp)).chunk(tp)[
            rank
        ]

    names = ("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight")
    if is_megatron:
        names = [
            f"language_model.{name}.weight"
            for name in ("embedding.word_embeddings", "encoder.final_layernorm", "output_layer")
        ]
    (folder / "model").mkdir(parents=True)
    for rank in range(tp):
        for stage in range(pp):
            numbers = range(
                stage * config.num_hidden_layers // pp, (stage + 1) * config.num_hidden_layers // pp
            )
            state = {name: each for number in numbers for name, each in layer(number, rank).items()}
            if stage == 0:
                state[names[0]] = rows("model.embed_tokens.weight", rank)
            if stage == pp - 1:
                state |= {
                    names[1]: whole["model.norm.weight"],
                    names[2]: rows("lm_head.weight", rank),
                }
            path = folder / f"model/dp_rank_00_tp_rank_{rank:02}_pp_rank_{stage:02}.pt"
            (_save_xser if xser else torch.save)(
                {name: each.clone() for name, each in state.items()}, path
            )
    if trained:
        torch.save({"global_step": 0}, folder / "user_content.pt")
        for marker in ("checkpoint", "done"):
            (folder / marker).write_text("1")
    return folder


def cut_gpt(model, folder, *, tp):
    """A GPT-2 or a GPT-NeoX, as Megatron's GPT."""
    base, heads, is_gpt2 = (
        model.base_model,
        model.config.num_attention_heads,
        model.config.model_type == "gpt2",
    )
    whole = {}  # each tensor, and the dimension that is sharded

    def add(name, module, dim=None, order=slice(None)):
        weight = module.weight.T if type(module).__name__ == "Conv1D" else module.weight
        whole[f"{name}.weight"] = weight[order], dim
        if getattr(module, "bias", None) is not None:
            whole[f"{name}.bias"] = module.bias[order], None if dim == 1 else dim

    rows = torch.arange(3 * model.config.hidden_size)
    by_head = rows.view(3, heads, -1).transpose(0, 1).flatten() if is_gpt2 else rows
    for number, block in enumerate(base.h if is_gpt2 else base.layers):
        theirs = (
            ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
            if is_gpt2
            else None
        )
        names = [
            "input_layernorm",
            "attention.query_key_value",
            "attention.dense",
            "post_attention_layernorm",
        ]
        names += ["mlp.dense_h_to_4h", "mlp.dense_4h_to_h"]
        for name, source, dim in zip(names, theirs or names, (None, 0, 1, None, 0, 1), strict=True):
            stored = f"encoder.layers.{number}.{name.replace('attention.', 'self_attention.')}"
            add(
                stored,
                block.get_submodule(source),
                dim,
                by_head if "query" in name else slice(None),
            )
    add("embedding.word_embeddings", model.get_input_embeddings(), 0)
    add("encoder.final_layernorm", base.ln_f if is_gpt2 else base.final_layer_norm)
    if is_gpt2:
        add("embedding.position_embeddings", base.wpe)
    if not model.config.tie_word_embeddings:
        add("output_layer", model.get_output_embeddings(), 0)
    (folder / "model").mkdir(parents=True)
    for rank in range(tp):
        state = {
            name: each if dim is None else each.chunk(tp, dim)[rank]
            for name, (each, dim) in whole.items()
        }
        state = {f"language_model.{name}": each.detach().clone() for name, each in state.items()}
        torch.save(state, folder / f"model/dp_rank_00_tp_rank_{rank:02}_pp_rank_00.pt")
    return folder


def _save_xser(state, path):
    module = types.ModuleType("torch_xla.utils.serialization")
    module.TensorReference = type("TensorReference", (), {"__module__": module.__name__})
    path.with_suffix(".pt.tensors").mkdir()
    for number, (name, tensor) in enumerate(state.items()):
        torch.save(tensor, path.with_suffix(".pt.tensors") / f"tensor_{number}.pt")
        state[name] = module.TensorReference()
        state[name].tid = number
    with mock.patch.dict(
        sys.modules, dict.fromkeys(["torch_xla", "torch_xla.utils", module.__name__], module)
    ):
        torch.save(state, path)
