"""The simulated GPU computes what the CPU does, or says that it cannot."""

import pytest
import torch
from helpers.oracle import assert_rounding
from helpers.simulated import on_gpus, try_on_gpus
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import (
    dropout,
    layer_norm,
    logsigmoid,
    rms_norm,
    scaled_dot_product_attention,
)

BF16_ROUNDING = 2**-7


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def with_gradients(function, inputs, place, dtype=None):
    """Return the function's result and its inputs' gradients, computed in that place."""
    leaves = [tensor.to(place, dtype).requires_grad_() for tensor in inputs]
    result = function(*leaves)
    d_result = torch.linspace(-1, 2, result.numel()).cos().view(result.shape)
    gradients = torch.autograd.grad(result, leaves, d_result.to(result))
    return [tensor.detach().float().cpu() for tensor in (result, *gradients)]


def assert_equal_in_bf16(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= BF16_ROUNDING * theirs.norm()


def check_attention_kernels():
    inputs = [random(2, 4, 24, 16, dtype=torch.bfloat16) for _ in range(3)]

    def attend(query, key, value):
        return scaled_dot_product_attention(query, key, value, is_causal=True)

    expected = with_gradients(attend, inputs, "cpu", torch.float32)
    kernels = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
    for kernel in kernels:
        with sdpa_kernel(kernel):
            assert_equal_in_bf16(with_gradients(attend, inputs, "cuda"), expected)


def test_each_attention_kernel_gives_the_cpus_values_and_gradients():
    on_gpus(1, check_attention_kernels)


def check_attention_dropout():
    """With the identity as values, the output is the dropped weights, which give dV by hand."""
    query = random(1, 1, 16, 16).cuda()
    value = torch.eye(16, device="cuda")[None, None].requires_grad_()
    weights = scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    weights.sum().backward()
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert_rounding(value.grad[0, 0, :, 0].cpu(), weights[0, 0].sum(0).detach().cpu())


def test_attentions_backward_pass_drops_what_its_forward_pass_did():
    on_gpus(1, check_attention_dropout)


def check_operators_that_the_cpu_lacks():
    left = random(16, 8, dtype=torch.bfloat16)
    right = random(2, 8, 8, dtype=torch.bfloat16)
    total = torch.ones(16, 8, device="cuda")
    torch.addmm(total, left.cuda(), right[0].cuda(), out_dtype=torch.float32, out=total)
    assert_rounding(total.cpu(), 1 + left.double() @ right[0].double())

    ends = torch.tensor([3, 12], dtype=torch.int32, device="cuda")
    grouped = torch._grouped_mm(left.cuda(), right.cuda(), ends).float().cpu()
    expected = [left[:3].float() @ right[0].float(), left[3:12].float() @ right[1].float()]
    assert_equal_in_bf16([grouped[:3], grouped[3:12]], expected)
    assert grouped[12:].isnan().all()  # which the real kernel leaves unset

    def normalize(x, weight):
        return logsigmoid(rms_norm(x, [8], weight, eps=1e-5))

    inputs = [random(5, 8), random(8)]
    found = with_gradients(normalize, inputs, "cuda")
    for ours, theirs in zip(found, with_gradients(normalize, inputs, "cpu"), strict=True):
        assert_rounding(ours, theirs)


def test_operators_that_the_cpu_lacks_follow_their_formulas():
    on_gpus(1, check_operators_that_the_cpu_lacks)


def multiply_groups_along_the_rows(edges):
    left = torch.ones(8, 16, dtype=torch.bfloat16, device="cuda")
    right = torch.ones(16, 8, dtype=torch.bfloat16, device="cuda")
    ends = torch.tensor(edges, dtype=torch.int32, device="cuda")
    return torch._grouped_mm(left, right, ends).cpu()


@pytest.mark.parametrize("edges", [[3, 16], [0, 16]], ids=["unaligned", "empty"])
def test_groups_that_the_real_kernel_asserts_against_are_refused(edges):
    result = try_on_gpus(1, multiply_groups_along_the_rows, edges)
    assert "CUDA error: groups of the sizes" in result.output


def check_shapes_that_depend_on_values():
    x = torch.tensor([3, 0, 3, 1], device="cuda")
    assert x.nonzero().flatten().tolist() == [0, 2, 3]
    assert x[x > 1].tolist() == [3, 3]
    assert x.bincount().tolist() == [1, 1, 0, 2]
    assert x.unique().tolist() == [0, 1, 3]
    assert x.repeat_interleave(x).tolist() == [3] * 6 + [1]
    assert torch.equal(x, x.clone())
    x[x == 3] = torch.tensor([7, 8], device="cuda")
    assert x.tolist() == [7, 0, 8, 1]


def test_a_shape_may_depend_on_values():
    on_gpus(1, check_shapes_that_depend_on_values)


def check_generators():
    ones = torch.ones(64, device="cuda")
    cpu_state = torch.get_rng_state()
    torch.cuda.manual_seed(1)
    first = dropout(ones)
    second = dropout(ones)
    torch.cuda.manual_seed(1)
    assert torch.equal(dropout(ones), first)
    assert not torch.equal(second, first)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_random_numbers_follow_the_gpus_generator_alone():
    on_gpus(1, check_generators)


def new_memory():
    return torch.empty(3, device="cuda").tolist()


def test_new_memory_holds_nan():
    assert torch.tensor(on_gpus(1, new_memory)).isnan().all()


def reused_memory():
    import torch._inductor.async_compile

    allocators = (
        lambda: torch.empty(3, device="cuda"),
        lambda: torch.empty_strided([3], [1], device="cuda"),
        lambda: torch._C._dynamo.guards._empty_strided_cuda((3,), (1,), torch.float32),
    )
    found = []
    for allocate in allocators:
        torch.ones(3, device="cuda")  # which is freed at once
        found += allocate().tolist()
    return found


def test_memory_that_the_allocator_reuses_holds_nan():
    assert torch.tensor(on_gpus(1, reused_memory)).isnan().all()


@pytest.fixture
def own_compiler_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")


def check_compiled_graph():
    from simulated_gpu.library import counts

    def function(x, weight):
        return (layer_norm(x, [24]) @ weight).softmax(-1).square().sum(0)

    compiled = torch.compile(function, dynamic=True)
    for tokens in (5, 33):
        inputs = [random(tokens, 24), random(24, 7)]
        found = with_gradients(compiled, inputs, "cuda")
        for ours, theirs in zip(found, with_gradients(function, inputs, "cpu"), strict=True):
            assert_rounding(ours, theirs)
    assert counts().compiled_launches > 0


@pytest.mark.slow
def test_a_compiled_graph_gives_the_cpus_values_and_gradients(own_compiler_cache):
    on_gpus(1, check_compiled_graph)


def check_compiled_division():
    def divide(x, y):
        return x.div(y, rounding_mode="trunc"), x.fmod(y), x // y, x % y

    x = torch.tensor([-7, 7, -1, 5])
    y = torch.tensor([2, -2, 3, 3])
    found = torch.compile(divide)(x.cuda(), y.cuda())
    for ours, theirs in zip(found, divide(x, y), strict=True):
        assert ours.tolist() == theirs.tolist()


@pytest.mark.slow
def test_a_compiled_graph_divides_negative_integers_as_the_cpu_does(own_compiler_cache):
    on_gpus(1, check_compiled_division)


def launch_on_other_memory(dtype, offset):
    """Give a kernel that was compiled for aligned floats something else, past torch's guards."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    compiled = torch.compile(torch.sin)
    floats = torch.ones(64, device="cuda")
    compiled(floats)
    other = torch.ones(256, dtype=dtype, device="cuda")[offset:]
    run = CachingAutotuner.run
    CachingAutotuner.run = lambda kernel, _, *rest, **options: run(kernel, other, *rest, **options)
    compiled(floats)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "offset", "message"),
    [(torch.bfloat16, 0, "*bf16 in place of *fp32"), (torch.float32, 1, "misaligned")],
)
def test_a_kernel_takes_only_what_it_was_compiled_for(own_compiler_cache, dtype, offset, message):
    result = try_on_gpus(1, launch_on_other_memory, dtype, offset)
    assert result.status != 0
    assert message in result.output


def call_an_operator_without_a_formula():
    x = torch.ones(4, 8, device="cuda")
    torch.ops.aten._thnn_fused_lstm_cell(x, x, x[:, :2].contiguous())


def launch_a_kernel_directly():
    import ctypes

    ctypes.CDLL("libcuda.so.1").cuLaunchKernel(None, 1, 1, 1, 1, 1, 1, 0, None, None, None)


def capture_a_graph():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        pass


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (call_an_operator_without_a_formula, "cannot compute aten._thnn_fused_lstm_cell"),
        (launch_a_kernel_directly, "A kernel was launched outside every operator"),
        (capture_a_graph, "cudaStreamBeginCapture is not simulated"),
    ],
)
def test_what_cannot_be_computed_is_an_error(function, message):
    result = try_on_gpus(1, function)
    assert result.status != 0
    assert message in result.output
