from dataclasses import replace
from functools import partial

import pytest
import torch

from covey.kernels.kv_cache import KVCacheShape
from covey.kernels.linear import LoraWeights
from covey.kernels.native.linear import PackedLinear
from covey.kernels.reference import LayerWeights
from covey.models.fast.decoder import Architecture, Decoder
from tests.kernels.test_attention import CPU, rows_of
from tests.kernels.twins import REFERENCE

WIDTH, INNER, HEADS, KV_HEADS, DIM, EPS = 72, 100, 6, 2, 20, 1e-5
SHAPE = KVCacheShape(2, KV_HEADS, DIM, prompts=2, prompt_tokens=5, seqs=90, seq_tokens=3)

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

    shape = Architecture(KV_HEADS, DIM, EPS, torch.rand(DIM // 2), 1.0, None)
    embedding = torch.randn(50, WIDTH)
    return Decoder(
        shape, embedding, [layer(), layer()], torch.ones(WIDTH), linear(WIDTH, 50), native
    )


@pytest.mark.parametrize(
    "options", [{}, {"int8": True, "rank": 4}, {"head_norms": True, "rank": 300}], ids=str
)
def test_a_fused_step_gives_the_bits_of_the_decoders_loop(native, dtype, options):
    decoder = decoder_of(native, dtype, **options)
    caches = [native.kv_cache(SHAPE, dtype, CPU) for _ in range(2)]
    for layer in range(2):
        qkv = torch.randn(5, HEADS + 2 * KV_HEADS, DIM).to(dtype)
        for cache in caches:
            cache.store_prompt(layer, 0, qkv, torch.arange(5))
            cache.store_prompt(layer, 1, qkv, torch.tensor([3]))
    fused = native.fuse(decoder.layers, EPS, caches[0])
    for length, count in enumerate([90, 9, 1]):
        prompts = [slot % 2 for slot in range(count)]
        rows = rows_of(range(count), [length] * count, prompts, [5 - 4 * p for p in prompts])
        given = torch.randint(50, (count,)), rows.prompt_lengths + length
        expected = decoder(*given, partial(caches[1].attend, seqs=rows))
        assert expected.isfinite().all()
        assert torch.equal(decoder.normalize(*fused(*decoder.embed(*given), rows)), expected)


def test_only_native_parts_are_fused(native, dtype):
    layers, cache = decoder_of(native, dtype).layers, native.kv_cache(SHAPE, dtype, CPU)
    reference = replace(layers[1], mlp_out=REFERENCE.linear(torch.ones(WIDTH, INNER), None))
    assert native.fuse([layers[0], reference], EPS, cache) is None
    assert native.fuse(layers, EPS, REFERENCE.kv_cache(SHAPE, dtype, CPU)) is None


def test_parts_that_do_not_fit_are_refused(native, dtype):
    decoder, cache = decoder_of(native, dtype), native.kv_cache(SHAPE, dtype, CPU)
    first = decoder.layers[0]
    with pytest.raises(ValueError, match="do not make a layer"):
        native.fuse([replace(first, gate_up=first.qkv, mlp_out=first.attention_out)], EPS, cache)
    with pytest.raises(ValueError, match="shape"):
        native.fuse([replace(first, mlp_norm=torch.ones(3))], EPS, cache)
    with pytest.raises(IndexError, match="3 layers do not fit"):
        native.fuse([first] * 3, EPS, cache)
    start = decoder.embed(torch.tensor([1]), torch.tensor([4]))
    with pytest.raises(IndexError, match="A row does not fit"):
        native.fuse(decoder.layers, EPS, cache)(*start, rows_of([90], [0], [0], [1]))
