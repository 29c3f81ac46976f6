"""A model's logits from its plain forward pass, with which both paths check themselves at start-up.

`plain_pass` also finds what follows the output layer, so that logits can be computed in chunks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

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


@contextmanager
def float32_activations(model: Any) -> Iterator[None]:
    """Have a 16-bit model compute in float32. Only one weight at a time is held in float32."""
    embeddings = model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, __, x: x.float()), _PromoteToFloat32():
        yield


class _PromoteToFloat32(TorchFunctionMode):
    """Runs in float32 the operations that refuse mixed dtypes, such as matrix products."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def promoted(x: Any) -> Any:
            is_16_bit = isinstance(x, Tensor) and x.dtype in (torch.bfloat16, torch.float16)
            return x.float() if is_16_bit else x

        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            return func(*map(promoted, args), **{name: promoted(x) for name, x in kwargs.items()})


def identity(logits: Tensor) -> Tensor:
    return logits


class PlainPass(NamedTuple):
    """What a model's own forward pass does around its output layer."""

    hidden_states: Tensor
    """The output layer's input."""
    logits: Tensor
    transform: Transform
    """What the model applies after its output layer, such as a soft cap."""


def plain_pass(
    model: Any, sequences: Sequence[tuple[int, ...]], **inputs: Tensor
) -> PlainPass | None:
    """Run sequences of one length. None if the logits are no known function of the output layer."""
    layer = model.get_output_embeddings()
    if layer is None:
        return None
    calls = []

    def plant(_module: Any, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        # Real logits may be too small to show a soft cap.
        ramp = torch.linspace(-100, 100, output.shape[-1], device=output.device).to(output.dtype)
        calls.append((given[0], output, ramp.expand_as(output)))
        return ramp.expand_as(output).clone()

    with layer.register_forward_hook(plant):
        ids = torch.tensor(sequences, device=model.device)
        logits = model(input_ids=ids, use_cache=False, **inputs).logits
    if len(calls) != 1 or calls[0][1].shape != logits.shape:
        return None
    [(hidden_states, output, planted)] = calls
    for transform in _known_transforms(model.config.get_text_config()):
        if torch.equal(transform(planted).float(), logits.float()):
            return PlainPass(hidden_states, transform(output), transform)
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
