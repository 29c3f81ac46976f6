"""Check that covey gives a model's text decoder what the model itself gives it for an image.

In 16 bits, rounding would hide a wrong position or mask from a comparison of logits. So the
decoder's arguments are compared, which also needs none of its weights.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.images import ImageSpan, as_image
from covey.kernels.attention import AttentionSpec, visible
from covey.kernels.prefix_tree import Tokens, count_lookahead
from covey.models.fast.decoder import Unsupported
from covey.models.fast.images import ImageEncoder, TokenRun, decoder_inputs
from covey.models.fast.tower import DecoderCall, Tower

_SIZE = 224, 56
"""It is narrow, so that rows differ from columns, and a processor cuts it into few tiles."""
_BEFORE = "What do you see in this picture? "
_AFTER = " It has a patch of many colours, and nothing else."
# The features' relative error. The tower runs on other kernels than in the model's own pass.
_FLOAT32_ERROR, _16_BIT_ERROR = 3e-3, 0.2


class ProbePrompt(NamedTuple):
    """A prompt with one image between two texts."""

    tokens: Tokens
    span: ImageSpan
    inputs: dict[str, Tensor]
    """The model's other arguments for it, on the device."""


def probe_prompt(tower: Tower) -> ProbePrompt:
    import PIL.Image

    colours = torch.randint(256, (4 * 16 * 3,), generator=torch.Generator().manual_seed(0))
    image = as_image(PIL.Image.frombytes("RGB", (16, 4), bytes(colours.tolist())).resize(_SIZE))
    inputs = tower.prepare(image, _BEFORE, _AFTER)
    tokens = tuple(inputs.pop("input_ids")[0].tolist())
    places = [place for place, token in enumerate(tokens) if token == tower.placeholder]
    if not places:
        raise Unsupported("its processor writes no placeholder tokens for an image")
    span = ImageSpan(image, places[0], places[-1] + 1)
    return ProbePrompt(tokens, span, {name: x.to(tower.device) for name, x in inputs.items()})


def check_decoder_inputs(tower: Tower, encoder: ImageEncoder) -> None:
    """Raise `Unsupported` unless the model and `decoder_inputs` agree on a prompt with an image.

    It also finds whether the model has two-way attention, and sets `tower.is_two_way`.
    """
    tokens, span, inputs = probe_prompt(tower)
    try:
        ids = torch.tensor([tokens], device=tower.device)
        tower.model(input_ids=ids, use_cache=False, **inputs)
    except DecoderCall as call:
        theirs = call.arguments
    else:
        raise Unsupported("it does not call its text decoder")
    masks = theirs.pop("attention_mask", None)
    tower.is_two_way = any(
        mask.ndim > 2 and _allowed(mask).triu(1).any() for mask in _tensors(masks)
    )
    ours = decoder_inputs(encoder, [TokenRun(tokens, [span], 0, len(tokens))], tower.device)
    assert ours.images is not None

    of_layer_types = masks.values() if isinstance(masks, Mapping) else [masks]
    if tower.is_two_way and not all(_is_two_way(mask, ours.two_way) for mask in of_layer_types):
        raise Unsupported("its tokens attend to later ones in a way that covey does not know")
    positions = theirs.pop("position_ids", None)
    if positions is None:
        positions = torch.arange(len(tokens), device=tower.device)[None]
    # Some models put a plain count before the three multimodal positions.
    if not torch.equal(positions[-3:].squeeze(-2), ours.positions):
        raise Unsupported("it gives an image positions that covey does not know")
    embedded = ours.images.merge(tower.decoder.embed(ours.tokens))
    expected = {"inputs_embeds": embedded[None], **ours.images.deepstack(len(tokens))}
    if not theirs.get("deepstack_visual_embeds"):
        theirs.pop("visual_pos_masks", None)  # With no features to add, their rows do not matter.
    for name in sorted(theirs.keys() | expected.keys()):
        pair = [list(_tensors(arguments.get(name))) for arguments in (theirs, expected)]
        if len(pair[0]) != len(pair[1]) or not all(map(_is_close, *pair)):
            raise Unsupported(f"its decoder takes an image through `{name}` in a way of its own")


def _tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in an argument, which may be a list or a dict of them."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)


def _allowed(mask: Tensor) -> Tensor:
    """A mask [1, 1, queries, keys] of booleans or of biases, as booleans on the CPU."""
    return (mask == 0 if mask.is_floating_point() else mask.bool()).cpu()


def _is_two_way(mask: Tensor | None, two_way: Sequence[range]) -> bool:
    """Whether a mask is causal but within these ranges, under the window of its last query."""
    if mask is None:  # It stands for causal attention.
        return False
    allowed, tokens = _allowed(mask), mask.shape[-1]
    spec = AttentionSpec(1, 1, 1, 1.0, window=int(allowed[0, 0, -1].sum()))
    positions, lookahead = torch.arange(tokens), count_lookahead(two_way, [tokens])
    return bool((allowed == visible(positions, positions, spec, lookahead)).all())


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Whether each row agrees as far as rounding allows. In 16 bits, a few may differ more."""
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    sizes = expected.float().norm(dim=-1).clamp(min=1e-6)
    errors = (found.float() - expected.float()).norm(dim=-1) / sizes
    if expected.dtype == torch.float32:
        return bool(errors.max() <= _FLOAT32_ERROR)
    # The text's rows are exactly equal, and would hide the image's.
    return not errors.any() or bool(errors[errors != 0].median() <= _16_BIT_ERROR)
