"""Every use of a private torch API. Each has a test that fails when torch moves it."""

import importlib
import json
import os
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple
from datetime import datetime
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.distributed import _functional_collectives as functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The releases in whose compiler we take short cuts. Another may order a graph's arguments
# differently. To admit a new one, raise the bound and run tests/unit/compilation on it.
_FIRST_KNOWN_TORCH = "2.13"
_FIRST_UNKNOWN_TORCH = "2.15.0.dev0"

if hasattr(functional, "all_gather_single_autograd"):  # torch 2.13 renamed both
    _all_gather = functional.all_gather_single_autograd
    _reduce_scatter = functional.reduce_scatter_single_autograd
else:
    _all_gather = functional.all_gather_tensor_autograd
    _reduce_scatter = functional.reduce_scatter_tensor_autograd


def cpu_has_avx512_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def cpu_has_amx() -> bool:
    return bool(torch.cpu._is_amx_tile_supported())


def cpu_computes_bf16() -> bool:
    return cpu_has_avx512_bf16() or cpu_has_amx()


def grouped_mm(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    product = torch._grouped_mm(a, b, offs=ends)  # public since torch 2.10
    return product.contiguous()  # as our graphs assume; torch may pad the rows


def varlen_flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens: torch.Tensor,
    longest: int,
    dropout: float,
    behind: int,
    ahead: int,
) -> torch.Tensor:
    """Call the operator beneath torch's `varlen_attn`, which passes it no dropout.

    Query, key and value are (tokens, heads, head size). `behind` and `ahead` are the keys that a
    query sees on each side; -1 is all of them.
    """
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=cu_seqlens,
        cum_seq_k=cu_seqlens,
        max_q=longest,
        max_k=longest,
        dropout_p=dropout,
        is_causal=behind == -1 and ahead == 0,
        return_debug_mask=False,
        window_size_left=behind,
        window_size_right=ahead,
    )
    return output


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def rendezvous_ranks(handler: Any) -> list[int]:
    """Return the nodes that were in the round when an elastic rendezvous handler last looked."""
    return list(handler._state_holder.state.participants.values())


def rendezvous_state_to_json(pickled: bytes) -> bytes:
    """Write as JSON the state that an elastic rendezvous handler in this process has pickled."""
    state = pickle.loads(pickled)
    fields = {
        "round": state.round,
        "complete": state.complete,
        "closed": state.closed,
        "deadline": state.deadline.isoformat() if state.deadline else None,
        "participants": [(astuple(node), rank) for node, rank in state.participants.items()],
        "wait_list": [astuple(node) for node in state.wait_list],
        "redundancy_list": [astuple(node) for node in state.redundancy_list],
        "last_heartbeats": [
            (astuple(node), time.isoformat()) for node, time in state.last_heartbeats.items()
        ],
    }
    return json.dumps(fields).encode()


def rendezvous_state_from_json(text: bytes) -> bytes:
    """Make the pickle that a handler expects, from JSON that anyone may have written."""
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _NodeDesc, _RendezvousState

    fields = json.loads(text)
    state = _RendezvousState()
    state.round = fields["round"]
    state.complete = fields["complete"]
    state.closed = fields["closed"]
    state.deadline = datetime.fromisoformat(fields["deadline"]) if fields["deadline"] else None
    state.participants = {_NodeDesc(*node): rank for node, rank in fields["participants"]}
    state.wait_list = {_NodeDesc(*node) for node in fields["wait_list"]}
    state.redundancy_list = {_NodeDesc(*node) for node in fields["redundancy_list"]}
    state.last_heartbeats = {
        _NodeDesc(*node): datetime.fromisoformat(time) for node, time in fields["last_heartbeats"]
    }
    return pickle.dumps(state)


def mark_length_dynamic(tensor: torch.Tensor, typical: int) -> None:
    """Let one graph serve every size of the first dimension.

    It is tuned for `typical`, whichever size it meets first.
    """
    torch._dynamo.mark_dynamic(tensor, 0, hint_override=typical)


class GraphCounts(NamedTuple):
    compiled: int
    cached: int


def graph_counts() -> GraphCounts:
    """Count the graphs that this process compiled, and those that it took from the cache."""
    from torch._dynamo.utils import counters

    counts = counters["inductor"]
    compiled = counts["fxgraph_cache_miss"] + counts["fxgraph_cache_bypass"]
    return GraphCounts(compiled, cached=counts["fxgraph_cache_hit"])


def graphs_traced() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def traced_all_gather(x: torch.Tensor, group: Any) -> torch.Tensor:
    """Gather along the first dimension, with a gradient, as vendors' compilers expect it."""
    return _all_gather(x, 0, group)


def traced_reduce_scatter(x: torch.Tensor, group: Any) -> torch.Tensor:
    return _reduce_scatter(x, "sum", 0, group)


def allow_many_graphs() -> None:
    torch._dynamo.config.recompile_limit = 64


def recompute_elementwise(wanted: bool) -> None:
    """Let a backward graph recompute a product's input, such as an activation's result."""
    from torch._functorch import config as functorch

    functorch.ban_recompute_materialized_backward = not wanted


def import_compiler() -> None:
    """Import what the first `torch.compile` would."""
    for name in ("_inductor.compile_fx", "_dynamo.repro.after_dynamo"):
        importlib.import_module(f"torch.{name}")


def configure_inductor() -> None:
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor
    from torch._inductor.cpu_vec_isa import VecISA

    # A backward graph is otherwise compiled on first use, which compiling ahead never reaches.
    functorch.force_non_lazy_backward_lowering = True
    # That header takes seconds to build, is kept outside the cache, and is built even when every
    # graph is a hit.
    precompiles_headers = os.environ.get("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS") == "1"
    inductor.cpp_cache_precompile_headers = precompiles_headers
    # Each rank would start a pool of workers, at a few hundred MB each.
    inductor.compile_threads = 1
    # On every call a graph would check the layout of its inputs and of operators' results, and
    # refuse the None of a gradient that went into its sum. torch.compile or `Replays` checks the
    # inputs. Only tests check that our operators' results lie as their `fake` says.
    inductor.size_asserts = False
    inductor.alignment_asserts = False
    # The probe starts an interpreter for each instruction set, to see that a library loads. Our
    # first graph shows that too.
    VecISA._probe_load = lambda *_: True
    _choose_no_kernel_by_length()


@cache
def _choose_no_kernel_by_length() -> None:
    """Make Inductor's choice of kernels independent of the number of tokens.

    It would choose by the typical length, and then refuse a real one beyond its threshold.
    """
    from torch._inductor import config as inductor
    from torch._inductor.codegen.cpp import CppKernel

    by_size = CppKernel.need_use_acc_helper

    def sums_in_chunks(kernel: Any, kind: str, dtype: torch.dtype, use_scalar: bool) -> bool:
        reduced_sizes = kernel.call_ranges[kernel.reduction_depth :]
        length_varies = any(size.free_symbols for size in reduced_sizes)
        if length_varies and kind == "sum" and dtype == torch.float32:
            return True
        return by_size(kernel, kind, dtype, use_scalar)

    CppKernel.need_use_acc_helper = sums_in_chunks
    if hasattr(inductor.triton, "mix_order_reduction"):  # a GPU's, in later versions of torch
        inductor.triton.mix_order_reduction = False


def compiler_is_known() -> bool:
    return _FIRST_KNOWN_TORCH <= torch.__version__ < _FIRST_UNKNOWN_TORCH


def call_without_dispatcher(functions: Mapping[Any, Callable[..., Any]]) -> None:
    """Have Inductor's code call the Python function of each of those operators itself.

    The way through torch's dispatcher, to C++ and back, costs as much as launching a product.
    """
    if not compiler_is_known():
        return
    from torch._inductor.codegen import custom_extern_kernel_codegen as registry
    from torch._inductor.select_algorithm import extern_kernels

    for operator, function in functions.items():
        name = operator.name().replace("::", "_")
        setattr(extern_kernels, name, function)  # all generated code imports this namespace
        write_call = partial(_write_call, f"extern_kernels.{name}")
        codegen = registry.CustomCodegen(python=write_call)
        registry.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = codegen


def _write_call(function_name: str, node: Any, write_line: Callable[[str], None]) -> None:
    arguments = ", ".join([*node.codegen_args(), *node.codegen_kwargs()])
    write_line(f"{node.get_name()} = {function_name}({arguments})")


class CompiledPasses(NamedTuple):
    """The two graphs behind a compiled function. Each takes a list, and empties it."""

    # From the function's arguments to its outputs, then saved tensors, then saved sizes.
    forward: Callable[[list[Any]], Sequence[Any]]
    # From the saved sizes, the saved tensors and the outputs' gradients to those of the arguments.
    backward: Callable[[list[Any]], Sequence[torch.Tensor | None]]
    output_count: int
    size_count: int


def compiled_passes(
    arguments: Sequence[Any], outputs: Sequence[torch.Tensor]
) -> CompiledPasses | None:
    """Return the graphs of the compiled call that has just made those outputs.

    The result is None unless calling the graphs is all that torch's own wrappers do for them.
    """
    if not compiler_is_known():
        return None
    node = outputs[0].grad_fn
    if any(output.grad_fn is not node for output in outputs):
        return None
    function = getattr(node, "_forward_cls", None)
    if function is None or getattr(function, "compiled_bw", None) is None:
        return None

    facts = function.metadata
    takes_arguments_as_given = len(facts.input_info) == len(arguments)
    returns_only_outputs = facts.num_forward == facts.num_outputs == len(outputs)
    # A backward graph expects each gradient to be laid out as its output is.
    takes_contiguous_gradients = all(output.is_contiguous() for output in outputs)
    if not (takes_arguments_as_given and returns_only_outputs and takes_contiguous_gradients):
        return None

    needs_wrappers = (
        any(given.mutates_data or given.mutates_metadata for given in facts.input_info)
        or facts.num_outputs_aliased > 0
        or facts.num_graphsafe_rng_states > 0  # as with dropout in a recomputed part, on a GPU
        or len(facts.tokens) + facts.num_backward_tokens > 0  # which order side effects
        or facts.num_tensors_saved_with_no_vc_check > 0  # as attributes of `ctx`
        or facts.num_opaque_objects_saved_for_bw > 0
        or function.maybe_subclass_metadata is not None
    )
    if needs_wrappers:
        return None
    return CompiledPasses(
        function.compiled_fw, function.compiled_bw, len(outputs), function.num_symints_saved_for_bw
    )


def take_saved_tensors(ctx: Any) -> list[torch.Tensor]:
    """Take what a forward pass has saved, so that the backward pass can free each after its use."""
    saved = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return saved


def inductor_then(instead: Callable[..., Any]) -> Callable[..., Any]:
    """Return a backend that compiles as Inductor does, but calls `instead` of the graph."""

    def backend(graph: Any, inputs: Any) -> Callable[..., Any]:
        torch._dynamo.lookup_backend("inductor")(graph, inputs)
        return instead

    return backend


def watched_backend(name: str, report: Callable[[Exception | None], None]) -> Callable[..., Any]:
    """Return the named backend, made to report each graph's outcome before the graph runs."""
    from torch._dynamo.exc import RestartAnalysis

    def backend(graph: Any, inputs: Any) -> Any:
        try:
            compiled = torch._dynamo.lookup_backend(name)(graph, inputs)
        except RestartAnalysis:  # no failure: the graph comes again
            raise
        except Exception as error:
            report(error)
            raise
        report(None)
        return compiled

    return backend


def compiler_error() -> type[Exception]:
    """Return the base class of what a backend's failure is raised as."""
    from torch._dynamo.exc import ShortenTraceback

    return ShortenTraceback


def fake_tensors() -> AbstractContextManager[Any]:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def _storages_in(tree: Any) -> set[torch.UntypedStorage]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return {tensor.untyped_storage() for tensor in tensors}


class LiveBytes(TorchDispatchMode):
    """Counts the memory of the tensors that are made inside it, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self.peak = 0
        self.peak_at_products = 0  # when torch's or one of our operators has just made its result

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would step aside for us

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in _storages_in(result) - _storages_in((args, kwargs)):
            self.now += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        if func is torch.ops.aten.mm.default or func.namespace == "loomtrain":
            self.peak_at_products = max(self.peak_at_products, self.now)
        return result

    def _free(self, size: int) -> None:
        self.now -= size
