"""Probe a model with a few tokens, to find which optimisations leave its logits unchanged."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from covey.models.general.routers import Routers

Transform = Callable[[Tensor], Tensor]

PROBE = (5, 9, 4, 11, 7, 6, 10, 8)
"""The token ids to probe with. Any would do, but the lowest are often special."""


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

    with ExitStack() as hooks:
        hooks.callback(layer.register_forward_hook(plant).remove)
        logits = probe_logits(model, PROBE)
    if len(planted) != 1 or planted[0].shape != (1, *logits.shape):
        return None
    for transform in _known_transforms(model.config.get_text_config()):
        if torch.equal(transform(planted[0][0]).float(), logits):
            return transform
    return None


def is_causal(model: Any) -> bool:
    """Whether changing later tokens leaves the earlier logits unchanged."""
    changed = (*PROBE[:4], *PROBE[:4])
    return agree(probe_logits(model, changed)[:4], probe_logits(model, PROBE)[:4], model.dtype)


def replays(model: Any, routers: Routers) -> bool:
    """Whether replaying the routers' recorded choices reproduces the model's logits."""
    logits, routes = routers.record(lambda: probe_logits(model, PROBE))
    with routers.forcing(routes):
        return agree(probe_logits(model, PROBE), logits, model.dtype)


def probe_logits(model: Any, tokens: tuple[int, ...]) -> Tensor:
    """Logits [len(tokens), vocabulary] from the model's uncached forward pass."""
    ids = torch.tensor([tokens], device=model.device)
    return model(input_ids=ids, use_cache=False).logits[0].float()


def agree(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two tensors of logits differ by no more than rounding in `dtype` explains."""
    logits, expected = (x.float() - x.float().mean(-1, keepdim=True) for x in (logits, expected))
    tolerance = 2e-4 if dtype == torch.float32 else 0.1
    return bool((logits - expected).norm() <= tolerance * expected.norm())


def _known_transforms(config: Any) -> list[Transform]:
    transforms: list[Transform] = [lambda logits: logits]
    if cap := getattr(config, "final_logit_softcapping", None):
        transforms.append(lambda logits: torch.tanh(logits / cap) * cap)
    if factor := getattr(config, "logit_scale", None):
        transforms.append(lambda logits: logits * factor)
    if divisor := getattr(config, "logits_scaling", None):
        transforms.append(lambda logits: logits / divisor)
    return transforms
