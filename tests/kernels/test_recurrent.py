import random

import pytest
import torch
from torch.nn import functional

from covey.kernels import prefix_tree
from covey.kernels.kv_cache import DecodeRow, PrefillChunk
from covey.kernels.recurrent import Convolution, ScanInputs
from covey.kernels.state_cache import StateCache, TreeRecurrence
from tests.kernels.twins import REFERENCE, assert_near, assert_twins

CPU = torch.device("cpu")
PROMPT = tuple(range(70))
SEQUENCES = [
    (*PROMPT, *[1] * 66),
    (*PROMPT, 1, 2, 2),  # A fork one token after a fork, within a convolution's reach of both.
    (*PROMPT, 3),
    (*PROMPT, 3),
    PROMPT[:64],
    (*PROMPT[:20], 0, 0),
    (0, 9),
    (7,),
]
TREE = prefix_tree.pack(SEQUENCES, CPU)
TOKENS = len(TREE.tokens)


class Conv:
    """A convolution's inputs for each token, its weights, and its result token by token."""

    def __init__(self, width, channels, *, silu):
        self.width, self.channels, self.silu = width, channels, silu

    def tensors(self, dtype):
        weights = [torch.randn(self.channels, self.width)]
        if self.silu:
            weights.append(torch.randn(self.channels))
        return [torch.randn(TOKENS, self.channels).to(dtype)], weights

    def run(self, recurrence, x, weight, bias=None):
        return recurrence.convolve("conv", x, Convolution(weight, bias, self.silu))

    def by_token(self, x, weight, bias=None):
        padded = functional.pad(x.T, (self.width - 1, 0))
        y = functional.conv1d(padded, weight[:, None], bias, groups=self.channels).T
        return functional.silu(y) if self.silu else y


class Scan:
    """Like `Conv`, for a scan."""

    def __init__(self, key_heads, heads, key_dim, value_dim, *, delta_rule):
        self.keys, self.values = (key_heads, key_dim), (heads, value_dim)
        self.delta_rule = delta_rule

    def tensors(self, dtype):
        heads = self.values[0]
        vectors = [torch.randn(TOKENS, *size).to(dtype) for size in (*[self.keys] * 2, self.values)]
        # The first head remembers for hundreds of tokens, and the last for about one.
        log_decay = -torch.rand(TOKENS, heads) * torch.logspace(-2, 0.5, heads)
        return [*vectors, log_decay, torch.rand(TOKENS, heads)], []

    def run(self, recurrence, *tensors):
        return recurrence.scan("scan", ScanInputs(*tensors, self.delta_rule))

    def by_token(self, queries, keys, values, log_decay, beta):
        (heads, value_dim), (key_heads, key_dim) = self.values, self.keys
        queries, keys = (x.repeat_interleave(heads // key_heads, dim=1) for x in (queries, keys))
        if self.delta_rule:
            queries = functional.normalize(queries, dim=2) / key_dim**0.5
            keys = functional.normalize(keys, dim=2)
        state, outputs = values.new_zeros(heads, key_dim, value_dim), []
        for q, k, v, g, b in zip(queries, keys, values, log_decay, beta, strict=True):
            state = state * g.exp()[:, None, None]
            if self.delta_rule:
                v = v - (k[:, :, None] * state).sum(1)
            state = state + k[:, :, None] * (b[:, None] * v)[:, None]
            outputs.append((q[:, :, None] * state).sum(1))
        return torch.stack(outputs)


LAYERS = {
    "short_conv": Conv(3, 21, silu=False),
    "conv_silu": Conv(4, 300, silu=True),
    "delta_rule": Scan(2, 4, 20, 72, delta_rule=True),
    "delta_rule_ungrouped": Scan(3, 3, 16, 8, delta_rule=True),
    "mamba2": Scan(1, 3, 9, 17, delta_rule=False),
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


@each_layer
def test_a_tree_equals_its_sequences_token_by_token(layer):
    torch.manual_seed(0)
    of_tokens, weights = layer.tensors(torch.float32)
    leaves = [tensor.requires_grad_() for tensor in (*of_tokens, *weights)]
    outputs = layer.run(TreeRecurrence(REFERENCE, TREE), *leaves)[torch.cat(TREE.nodes)]
    weights = [weight.double() for weight in weights]
    expected = torch.cat(
        [layer.by_token(*(x[nodes].double() for x in of_tokens), *weights) for nodes in TREE.nodes]
    ).float()
    assert_near(outputs, expected, torch.float32)
    direction = torch.randn_like(outputs)
    grads = (torch.autograd.grad(y, leaves, direction) for y in (outputs, expected))
    for actual, wanted in zip(*grads, strict=True):
        assert_near(actual, wanted, torch.float32)


@each_layer
def test_native_tree(native, dtype, layer):
    def call(kernels, *tensors):
        return layer.run(TreeRecurrence(kernels, TREE), *tensors)

    of_tokens, weights = layer.tensors(dtype)
    assert_twins(native, call, [*of_tokens, *weights], dtype)


def sample_like_passes(kernels, layer, of_tokens, weights):
    """Run the tree as a sampler would. Return the nodes that were run, and their outputs."""
    device = of_tokens[0].device
    cache, nodes, outputs = StateCache(kernels, 9, device), [], []

    def run(recurrence, some):
        nodes.append(some)
        outputs.append(layer.run(recurrence, *(x[some] for x in of_tokens), *weights))

    def row(slot, length, prompt_slot):
        return DecodeRow(0, slot, length, prompt_slot, 0, 0)

    long, fork, short, _, _, early, tiny, _ = TREE.nodes
    prompts = prefix_tree.pack([PROMPT, PROMPT[:20], PROMPT[:1]], device)
    cache.reserve(3)
    run(cache.store_prompts([2, 1, 3], prompts), long[:70])
    cache.reserve(8)
    rows = torch.tensor([row(4, 0, 2), row(5, 0, 2), row(6, 0, 3)], device=device)
    run(cache.decode(rows), torch.stack([long[70], short[70], tiny[1]]))
    chunks = [PrefillChunk(7, 0, 2, 2, 70), PrefillChunk(8, 0, 1, 1, 20)]
    rows = torch.tensor([row(4, 1, 2)], device=device)
    run(cache.extend(rows, chunks), torch.cat([long[71:72], fork[70:72], early[20:21]]))
    run(cache.extend(None, [PrefillChunk(4, 2, 63, 2, 70)]), long[72:135])
    rows = torch.tensor([row(8, 1, 1), row(4, 65, 2), row(7, 2, 2)], device=device)
    run(cache.decode(rows), torch.stack([early[21], long[135], fork[72]]))
    return torch.cat(nodes), torch.cat(outputs)


@each_layer
@torch.no_grad()
def test_prefill_and_decode_equal_the_tree(dtype, layer):
    of_tokens, weights = layer.tensors(dtype)
    expected = layer.run(TreeRecurrence(REFERENCE, TREE), *(x.float() for x in of_tokens), *weights)
    nodes, outputs = sample_like_passes(REFERENCE, layer, of_tokens, weights)
    assert_near(outputs, expected[nodes], dtype)


@each_layer
@torch.no_grad()
def test_native_prefill_and_decode_equal_the_tree_bit_for_bit(native, dtype, layer):
    of_tokens, weights = layer.tensors(dtype)
    expected = layer.run(TreeRecurrence(native, TREE), *of_tokens, *weights)
    nodes, outputs = sample_like_passes(native, layer, of_tokens, weights)
    assert torch.equal(outputs, expected[nodes])


def test_every_token_of_a_random_tree_continues_from_its_parent():
    rng = random.Random(0)
    for _ in range(50):
        sequences = [tuple(rng.choices((0, 1), k=rng.randint(1, 7))) for _ in range(9)]
        tree = prefix_tree.pack(sequences, CPU)
        # With ones for keys and queries and no decay, Mamba's scan sums the values on the path.
        values, ones = torch.randn(len(tree.tokens), 1, 1), torch.ones(len(tree.tokens), 1, 1)
        inputs = ScanInputs(ones, ones, values, 0 * ones[:, 0], ones[:, 0], delta_rule=False)
        sums = TreeRecurrence(REFERENCE, tree).scan("sum", inputs)
        for nodes in tree.nodes:
            torch.testing.assert_close(sums[nodes], values[nodes].cumsum(0))


@pytest.mark.parametrize("name", ["short_conv", "mamba2"])
@torch.no_grad()
def test_native_decode_refuses_a_slot_that_was_released(native, dtype, name):
    layer, cache = LAYERS[name], StateCache(native, 9, CPU)
    of_tokens, weights = layer.tensors(dtype)
    token = [*(x[:1] for x in of_tokens), *weights]
    cache.reserve(1)
    layer.run(cache.store_prompts([1], prefix_tree.pack([(0,)], CPU)), *token)
    cache.release()
    with pytest.raises(IndexError, match="no state"):
        layer.run(cache.decode(torch.tensor([DecodeRow(0, 1, 1, 1, 1, 0)])), *token)
