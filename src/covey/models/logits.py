"""Find what a model applies after its output layer, so that logits can be computed in chunks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Transform = Callable[[Tensor], Tensor]

PROBE = (5, 9, 4, 11, 7, 6, 10, 8)
"""The token ids to probe with. Any would do, but the lowest are often special."""


def plain_logits(model: Any, tokens: tuple[int, ...]) -> Tensor:
    """Logits [len(tokens), vocabulary] from the model's uncached forward pass."""
    ids = torch.tensor([tokens], device=model.device)
    return model(input_ids=ids, use_cache=False).logits[0].float()


def agree(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two tensors of logits differ by no more than rounding in `dtype` explains."""
    logits, expected = (x.float() - x.float().mean(-1, keepdim=True) for x in (logits, expected))
    tolerance = 2e-4 if dtype == torch.float32 else 0.1
    return bool((logits - expected).norm() <= tolerance * expected.norm())


def identity(logits: Tensor) -> Tensor:
    return logits


def output_transform(model: Any) -> Transform | None:
    """What the model applies after its output layer, such as a soft cap. None if unknown."""
    layer = model.get_output_embeddings()
    if layer is None:
        return None
    planted = []

    def plant(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        # Real logits may be too small to show a soft cap.
        ramp = torch.linspace(-100, 100, output.shape[-1], device=output.device)
        planted.append(ramp.to(output.dtype).expand_as(output).clone())
        return planted[-1].clone()

    with layer.register_forward_hook(plant):
        logits = plain_logits(model, PROBE[:2])
    if len(planted) != 1 or planted[0].shape != (1, *logits.shape):
        return None
    for transform in _known_transforms(model.config.get_text_config()):
        if torch.equal(transform(planted[0][0]).float(), logits):
            return transform
    return None


def _known_transforms(config: Any) -> list[Transform]:
    transforms: list[Transform] = [identity]
    if cap := getattr(config, "final_logit_softcapping", None):
        transforms.append(lambda logits: torch.tanh(logits / cap) * cap)
    if factor := getattr(config, "logit_scale", None):
        transforms.append(lambda logits: logits * factor)
    if divisor := getattr(config, "logits_scaling", None):
        transforms.append(lambda logits: logits / divisor)
    return transforms
