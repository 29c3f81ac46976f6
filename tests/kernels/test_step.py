from dataclasses import replace

import pytest
import torch

from covey.kernels.linear import LoraWeights
from covey.kernels.native.linear import PackedLinear
from covey.kernels.reference import LayerWeights
from covey.models.fast.decoder import ForwardContext
from covey.models.fast.fused import Architecture, FusedDecoder
from tests.kernels.test_attention import cache_of, rows_of, spec_of, store
from tests.kernels.twins import REFERENCE

WIDTH, INNER, HEADS, KV_HEADS, DIM, EPS = 72, 100, 6, 2, 20, 1e-5
SPEC = spec_of(HEADS, KV_HEADS, DIM)
SLOT_TOKENS = [5, 5, *[3] * 90]

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def decoder_of(native, dtype, *, int8=False, head_norms=False, rank=0):
    def linear(inputs, outputs):
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
        layer = PackedLinear(native._library, weight, torch.randn(outputs).to(dtype), int8=int8)
        adapter = LoraWeights(torch.randn(rank, inputs), torch.randn(outputs - 3, rank), 0.01, 3)
        return layer.with_lora([adapter] if rank else [])

    def layer():
        return LayerWeights(
            attention_norm=torch.randn(WIDTH),
            qkv=linear(WIDTH, (HEADS + 2 * KV_HEADS) * DIM),
            qk_norms=(torch.randn(DIM), torch.randn(DIM)) if head_norms else None,
            attention_out=linear(HEADS * DIM, WIDTH),
            mlp_norm=torch.randn(WIDTH),
            gate_up=linear(WIDTH, 2 * INNER),
            mlp_out=linear(INNER, WIDTH),
        )

    shape = Architecture([SPEC] * 2, EPS, torch.rand(DIM // 2), 1.0, None)
    embedding = torch.randn(50, WIDTH)
    return FusedDecoder(
        shape, embedding, [layer(), layer()], torch.ones(WIDTH), linear(WIDTH, 50), native
    )


@pytest.mark.parametrize(
    "options", [{}, {"int8": True, "rank": 4}, {"head_norms": True, "rank": 300}], ids=str
)
def test_a_fused_step_gives_the_bits_of_the_decoders_loop(native, dtype, options):
    decoder = decoder_of(native, dtype, **options)
    specs = [SPEC, replace(SPEC, scale=0.1, window=3, softcap=2.0)]
    caches = [cache_of(native, specs, dtype, SLOT_TOKENS) for _ in range(2)]
    for layer in range(2):
        qkv = torch.randn(5, HEADS + 2 * KV_HEADS, DIM).to(dtype)
        for cache in caches:
            store(cache, layer, 1, qkv)
            store(cache, layer, 2, qkv[3:4])
    fused = native.fuse(decoder.layers, EPS, caches[0])
    for length, count in enumerate([90, 9, 1]):
        prompts = [1 + slot % 2 for slot in range(count)]
        rows = rows_of(range(3, 3 + count), [length] * count, prompts, [9 - 4 * p for p in prompts])
        given = torch.randint(50, (count,)), 9 - 4 * torch.tensor(prompts) + length
        expected = decoder(*given, ForwardContext(caches[1].decode(rows), recurrence=None))
        assert expected.isfinite().all()
        assert torch.equal(decoder.normalize(*fused(*decoder.embed(*given), rows)), expected)


def test_only_native_parts_are_fused(native, dtype):
    layers, cache = (
        decoder_of(native, dtype).layers,
        cache_of(native, [SPEC] * 2, dtype, SLOT_TOKENS),
    )
    reference = replace(layers[1], mlp_out=REFERENCE.linear(torch.ones(WIDTH, INNER), None))
    assert native.fuse([layers[0], reference], EPS, cache) is None
    assert native.fuse(layers, EPS, cache_of(REFERENCE, [SPEC] * 2, dtype, SLOT_TOKENS)) is None


def test_parts_that_do_not_fit_are_refused(native, dtype):
    decoder, cache = decoder_of(native, dtype), cache_of(native, [SPEC] * 2, dtype, SLOT_TOKENS)
    first = decoder.layers[0]
    with pytest.raises(ValueError, match="do not make a layer"):
        native.fuse(
            [replace(first, gate_up=first.qkv, mlp_out=first.attention_out)] * 2, EPS, cache
        )
    with pytest.raises(ValueError, match="shape"):
        native.fuse([replace(first, mlp_norm=torch.ones(3))] * 2, EPS, cache)
    with pytest.raises(ValueError, match="not for 3 layers"):
        native.fuse([first] * 3, EPS, cache)
    with pytest.raises(ValueError, match="one head size"):
        native.fuse(decoder.layers, EPS, cache_of(native, [SPEC, spec_of(6, 2, 8)], dtype, [1]))
    start = decoder.embed(torch.tensor([1]), torch.tensor([4]))
    with pytest.raises(IndexError, match="does not fit"):
        native.fuse(decoder.layers, EPS, cache)(*start, rows_of([93], [0], [1], [1]))
