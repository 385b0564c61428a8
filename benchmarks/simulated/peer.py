"""A `transformers` model under FSDP2, set up as torchtitan sets up its own.

Each block and the loss are compiled, gradients are reduced in fp32, AdamW is fused, experts use the
grouped product, and the allocator has expandable segments.
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import masking_utils

from simulated.cases import LEARNING_RATE, MAX_GRADIENT_NORM, Case


def sharded_model(case: Case) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(**case.model, use_cache=False)
    options = {"experts_implementation": "grouped_mm"} if "num_experts" in case.model else {}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, **options)

    mesh = dist.init_device_mesh("cuda", (case.ranks,))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        layer.compile(dynamic=False)
        # One GPU has nothing to gain by dropping the weights between the passes.
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=case.ranks > 1)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model.to_empty(device="cuda").train()


def make_step(case: Case) -> Callable[[int], None]:
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    torch._inductor.config.compile_threads = 1
    torch.cuda.set_device(0)
    # The model reads the positions to learn that no row is packed. Here it would read zeros, and
    # build a mask. So it is told, which also spares it one wait for each micro-batch.
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    if not dist.is_initialized():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=case.ranks)
    model = sharded_model(case)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    tokens = torch.zeros(case.sequences, case.length, dtype=torch.long, device="cuda")

    def step(micro_batches: int) -> None:
        total = torch.zeros((), device="cuda")
        for _ in range(micro_batches):
            loss = model(tokens, labels=tokens).loss / micro_batches
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        if case.ranks > 1:
            dist.all_reduce(total)
        total.item()

    return step
