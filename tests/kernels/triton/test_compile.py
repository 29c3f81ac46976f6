"""Each kernel compiles for real GPUs at real models' sizes. To cover a new one, add to `CASES`."""

import re
from typing import NamedTuple

import pytest
import torch

from covey.kernels.prefix_tree import pack
from covey.kernels.recurrent import Convolution, ScanInputs, StatePool
from covey.kernels.triton.varlen_attention import sum_over_paths
from covey.types import Sampling
from tests.kernels.test_attention import spec_of
from tests.kernels.triton.harness import SHARED_MEMORY, compiling, unchecked_kernels

pytestmark = pytest.mark.backends


class Model(NamedTuple):
    dtype: torch.dtype
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int


QWEN3_1_7B = Model(torch.bfloat16, 2048, 6144, 16, 8, 128, 151936)
QWEN3_32B = Model(torch.bfloat16, 5120, 25600, 64, 8, 128, 151936)
ODD_SIZES = Model(torch.float32, 2560, 6912, 8, 4, 80, 50257)


def empty(*shape, dtype=torch.float32, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def add_norm(kernels, model, rows):
    for trained in False, True:
        update = empty(rows, model.hidden, dtype=model.dtype, grad=True)
        weight = empty(model.hidden, grad=trained)
        backward(*kernels.add_norm(empty(rows, model.hidden), update, weight, 1e-6))


def swiglu(kernels, model, rows):
    backward(kernels.swiglu(empty(rows, 2 * model.intermediate, dtype=model.dtype, grad=True)))


def apply_rope(kernels, model, rows):
    all_heads, angles = model.heads + 2 * model.kv_heads, empty(rows, model.head_dim // 2)
    frozen, trained = empty(model.head_dim), empty(model.head_dim, grad=True)
    for norms in None, (frozen, frozen), (trained, trained):
        qkv = empty(rows, all_heads, model.head_dim, dtype=model.dtype, grad=True)
        backward(kernels.apply_rope(qkv, angles, angles, model.kv_heads, norms))


def logprobs(kernels, model, rows):
    logits = empty(rows, model.vocabulary, dtype=model.dtype, grad=True)
    targets = empty(rows + 1, rows, dtype=torch.int64)[1:]  # Any count, at any address.
    backward(kernels.logprobs(logits.clone(), targets, 1))


def decode(kernels, model, rows):
    sizes = model.heads, model.kv_heads, model.head_dim
    qkv = empty(rows, model.heads + 2 * model.kv_heads, model.head_dim, dtype=model.dtype)
    for spec, sinks in (spec_of(*sizes), None), (spec_of(*sizes, softcap=50.0), empty(model.heads)):
        cache = kernels.kv_cache([spec] * 2, 4, 4, model.dtype, qkv.device)
        cache.decode(empty(rows, 6, dtype=torch.int64))(rows % 2, qkv, sinks)


def tree_gradient(kernels, model, rows):
    tree = pack([tuple(range(rows))], torch.device("meta"))
    heads = model.heads, model.kv_heads, model.kv_heads
    grads = [empty(rows, count, model.head_dim, dtype=model.dtype) for count in heads]
    sum_over_paths(grads, tree, spec_of(model.heads, model.kv_heads, model.head_dim))


def sample(kernels, model, rows):
    logits = empty(rows, model.vocabulary, dtype=model.dtype)
    uniforms = empty(rows + 1, dtype=torch.float64)[rows % 2 :][:rows]
    seen = empty(rows, model.vocabulary, dtype=torch.bool)
    kernels.sample(logits, uniforms, Sampling(), 0)
    kernels.sample(logits, uniforms, Sampling(top_p=0.9), 32)
    kernels.sample(logits, uniforms, Sampling(1, 128, 0.9, 1.1), 0, seen)


def recurrent_steps(kernels, model, rows):
    pool, slots = StatePool(empty(1)), empty(2, rows, dtype=torch.int64)
    x, weight = (empty(*size, dtype=model.dtype) for size in [(rows, 8192), (8192, 4)])
    kernels.convolve_step(x, Convolution(weight, x[0], silu=True), pool, slots)
    for key_dim, delta_rule in (128, True), (256, False):
        keys = empty(rows, model.kv_heads, key_dim, dtype=model.dtype)
        values = empty(rows, model.heads, model.head_dim, dtype=model.dtype)
        gates = empty(rows, model.heads)
        kernels.scan_step(ScanInputs(keys, keys, values, gates, gates, delta_rule), pool, slots)


CASES = [recurrent_steps, decode, tree_gradient, add_norm, swiglu, apply_rope, logprobs, sample]
"""Each takes the kernels, a model and a number of rows, and makes every launch of one operation."""


def compiled(case, capability, model, rows):
    with compiling(capability) as binaries:
        case(unchecked_kernels(), model, rows)
    assert binaries
    return binaries


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("capability", "model"),
    [(80, QWEN3_1_7B), (89, QWEN3_1_7B), (90, QWEN3_1_7B), (90, QWEN3_32B), (89, ODD_SIZES)],
    ids=["sm_80-1.7B", "sm_89-1.7B", "sm_90-1.7B", "sm_90-32B", "sm_89-odd"],
)
def test_it_compiles_without_spills_and_within_shared_memory(case, capability, model):
    for binary in compiled(case, capability, model, rows=256):
        assert binary.spilled_bytes == 0, binary.name
        assert binary.shared_bytes <= SHARED_MEMORY[capability], binary.name


@pytest.mark.parametrize("case", CASES)
def test_one_binary_serves_any_number_of_rows(case):
    """Another binary would stall a step while it compiles, and no check would have seen it."""
    digests = [
        {binary.digest for binary in compiled(case, 90, QWEN3_1_7B, rows)} for rows in (1, 7, 256)
    ]
    assert digests[0] == digests[1] == digests[2]


@pytest.mark.parametrize(
    "heads", [(64, 8, 64), (8, 4, 256), (8, 1, 512), (16, 16, 192), (71, 1, 64)], ids=str
)
def test_decoding_compiles_for_unusual_heads(heads):
    model = Model(torch.bfloat16, 0, 0, *heads, 0)
    for binary in compiled(decode, 89, model, rows=256):
        assert binary.spilled_bytes == 0, binary.name
        assert binary.shared_bytes <= SHARED_MEMORY[89], binary.name


def test_decoding_streams_its_pages_in_the_widest_loads():
    """An address that is read on the device loses its alignment, unless the kernel restates it."""
    ptx = compiled(decode, 90, QWEN3_1_7B, rows=256)[0].ptx
    assert set(re.findall(r"cp\.async\.cg\.shared\.global .*\], (0x\w+)", ptx)) == {"0x10"}
