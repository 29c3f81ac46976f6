"""Two-way attention within an image, against a dense mask over each sequence by itself."""

from dataclasses import replace

import pytest
import torch

from covey.kernels.kv_cache import PrefillChunk
from covey.kernels.prefix_tree import pack
from tests.kernels.test_attention import (
    CPU,
    cache_of,
    poisoned_memory,  # noqa: F401
    random_qkv,
    rows_of,
    spec_of,
    store,
)
from tests.kernels.twins import REFERENCE

# Negative ids are images' tokens, and each thousand is one image.
LARGE, OTHER, SMALL, DOT = (
    tuple(range(-1000 * number, -1000 * number + size))
    for number, size in enumerate([90, 70, 2, 1], start=1)
)
PROMPT = (1, 2, 3, *LARGE, 4)
SEQUENCES = [
    (*PROMPT, 5, 6, *OTHER, *SMALL, 7, *DOT, 8),
    (*PROMPT, 5, 9, *LARGE),
    (*PROMPT, 10),
    (1, 2, 3, *OTHER, 4, 5),
    (*SMALL, 4),
]
LAYERS = {
    "global": (spec_of(4, 2, 16), False),
    "a window smaller than an image": (spec_of(3, 1, 8, window=5), False),
    "everything": (spec_of(2, 2, 21, window=80, softcap=4.0), True),
}


def image_rows(tokens):
    """The range of each image in tokens that hold only whole ones."""
    sizes = {image[0]: len(image) for image in (LARGE, OTHER, SMALL, DOT)}
    return [range(at, at + sizes[token]) for at, token in enumerate(tokens) if token in sizes]


def dense_attention(qkv, tokens, spec, sinks):
    """One sequence, under the mask that `transformers` gives Gemma 3."""
    mask = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
    for rows in image_rows(tokens):
        mask[rows.start : rows.stop, rows.start : rows.stop] = True
    if spec.window:
        mask = mask.triu(1 - spec.window)
    queries, *kv = qkv.transpose(0, 1).split([spec.heads, spec.kv_heads, spec.kv_heads])
    keys, values = (x.repeat_interleave(spec.heads // spec.kv_heads, dim=0) for x in kv)
    scores = queries @ keys.mT * spec.scale
    weights = (spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores).exp()
    mass = (weights * mask).sum(-1, keepdim=True) + sum(x.exp()[:, None, None] for x in sinks)
    return (weights * mask / mass @ values).transpose(0, 1).flatten(1)


def assert_rows_near(found, expected, dtype):
    errors = (found.cpu().double() - expected).view(len(found), -1).norm(dim=1)
    sizes = expected.view(len(found), -1).norm(dim=1)
    assert (errors < (1e-2 if dtype == torch.bfloat16 else 1e-5) * (sizes + sizes.mean())).all()


def check_tree(kernels, dtype, device, spec, has_sinks):
    torch.manual_seed(0)
    tree = pack(SEQUENCES, device)
    tree = replace(tree, two_way=image_rows(tree.tokens.tolist()))
    inputs = [random_qkv(len(tree.tokens), spec, dtype)]
    if has_sinks:
        inputs.append(torch.randn(spec.heads) + 2)
    direction = torch.randn(len(tree.tokens), spec.heads * spec.head_dim).to(dtype)

    qkv, *sinks = leaves = [x.double().requires_grad_() for x in inputs]
    outputs = torch.empty_like(direction, dtype=torch.float64)
    for tokens, nodes in zip(SEQUENCES, tree.nodes, strict=True):
        outputs[nodes.cpu()] = dense_attention(qkv[nodes.cpu()], tokens, spec, sinks)
    expected = outputs.detach(), *torch.autograd.grad(outputs, leaves, direction.double())

    qkv, *sinks = leaves = [x.to(device).requires_grad_() for x in inputs]
    outputs = kernels.attend(qkv, tree, spec, *sinks)
    found = outputs.detach(), *torch.autograd.grad(outputs, leaves, direction.to(device))
    for pair in zip(found, expected, strict=True):
        assert_rows_near(*pair, dtype)


def check_chunks(kernels, dtype, device, spec, has_sinks):
    """Two sequences continue one prompt, in two passes of chunks and then a decode step."""
    torch.manual_seed(0)
    sequences, shared = [SEQUENCES[0], (*SEQUENCES[1], 11, 12)], len(PROMPT)
    sinks = [torch.randn(spec.heads) + 2] if has_sinks else []
    prompt = random_qkv(shared, spec, dtype)
    own = [random_qkv(len(tokens) - shared, spec, dtype) for tokens in sequences]
    expected = [
        dense_attention(torch.cat([prompt, qkv]).double(), tokens, spec, sinks)[shared:]
        for qkv, tokens in zip(own, sequences, strict=True)
    ]
    sinks = [x.to(device) for x in sinks]
    cache = cache_of(kernels, [spec], dtype, [shared, *map(len, own)], device)
    store(cache, 0, 1, prompt.to(device))

    def of_parts(tensors, parts):
        return torch.cat([x[part] for x, part in zip(tensors, parts, strict=True)])

    for parts in ([slice(0, 72), slice(0, 1)], [slice(72, 76), slice(1, 93)]):
        chunks = [
            PrefillChunk(n, p.start, p.stop - p.start, 1, shared) for n, p in enumerate(parts, 2)
        ]
        tokens = of_parts([torch.tensor(each[shared:]) for each in sequences], parts).tolist()
        found = cache.extend(chunks, image_rows(tokens))(0, of_parts(own, parts).to(device), *sinks)
        assert_rows_near(found, of_parts(expected, parts), dtype)
    rows, last = rows_of([2, 3], [76, 93], [1, 1], [shared] * 2), [slice(-1, None)] * 2
    found = cache.decode(rows.to(device))(0, of_parts(own, last).to(device), *sinks)
    assert_rows_near(found, of_parts(expected, last), dtype)


@pytest.mark.parametrize("check", [check_tree, check_chunks])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_reference(monkeypatch, check, layer):
    monkeypatch.setattr("covey.kernels.attention._QUERIES_AT_ONCE", 32)  # Fewer than an image.
    check(REFERENCE, torch.float32, CPU, *LAYERS[layer])


@pytest.mark.parametrize("check", [check_tree, check_chunks])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_c_kernels(native, dtype, check, layer):
    check(native, dtype, CPU, *LAYERS[layer])


@pytest.mark.parametrize("rows", [range(2, 4), range(4, 6), range(5, 6), range(-1, 1)], ids=str)
def test_a_range_that_leaves_its_branch_is_refused(native, dtype, rows):
    spec, tree = spec_of(2, 1, 8), pack([(1, 2, 3), (1, 4, 5)], CPU)
    qkv, chunks = (
        random_qkv(5, spec, dtype),
        [PrefillChunk(2, 0, 3, 1, 0), PrefillChunk(3, 0, 2, 1, 0)],
    )
    for kernels in (REFERENCE, native):
        with pytest.raises(ValueError, match="within one branch"):
            kernels.attend(qkv, replace(tree, two_way=[rows]), spec)
        with pytest.raises(ValueError, match="within one branch"):
            cache_of(kernels, [spec], dtype, [1, 3, 2]).extend(chunks, [rows])(0, qkv)
