"""The logits that the start-up probe expects, and how far rounding may move a candidate from them.

Some models magnify rounding. With key biases as large as Qwen2.5's, two correct passes in 16 bits
can give visibly different logits. So a candidate that is far from the plain pass is judged again:
it may be up to twice as far from the float32 logits as the model's own 16-bit pass is.

A split model makes its plain pass with one layer's whole weights at a time, on every rank.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from covey.kernels.prefix_tree import Tokens
from covey.models.fast.decoder import Unsupported
from covey.models.fast.projection import is_plain_linear
from covey.models.logits import float32_activations, plain_pass
from covey.models.multimodal import text_decoder
from covey.models.sharding import fsdp, lockstep

# Relative errors of a token's logits. Unrelated logits have an error of about 1.4.
_FLOAT32_ERROR = 3e-3
_USUAL_16_BIT_ERROR = 0.2
_LARGEST_16_BIT_ERROR = 0.8


class ExpectedLogits:
    """A model's own logits for sequences of one length."""

    def __init__(
        self,
        model: Any,
        sequences: list[Tokens],
        dtype: torch.dtype,
        *,
        eager: bool,
        inputs: Mapping[str, Tensor] | None = None,
    ) -> None:
        """With `eager`, the model runs the attention code in its own file.

        `inputs` are its other arguments, such as an image's pixels.
        """
        self._inputs = inputs or {}
        self.sequences = sequences
        self._model = model
        self._dtype = dtype
        self._attention = partial(_eager_attention, model) if eager else nullcontext
        outputs, backbone = [], text_decoder(model)
        hook = backbone.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
        with hook, self._attention(), _whole_layers(model):
            plain = plain_pass(model, sequences, **self._inputs)
        if plain is None or not is_plain_linear(model.get_output_embeddings()):
            raise Unsupported("its logits are not a plain linear layer's")
        if len(outputs) != 1 or not torch.equal(outputs[0], plain.hidden_states):
            raise Unsupported(
                "it changes the hidden states between its decoder and its output layer"
            )
        self.transform = plain.transform
        """What the model applies after its output layer."""
        self._logits = plain.logits

    def match(self, logits: Tensor, places: Sequence[tuple[int, int]]) -> bool:
        """Whether logits [n, vocabulary] differ from the model's by no more than rounding explains.

        `places` has the index of each row's sequence, and its position there.
        """
        index = tuple(map(list, zip(*places, strict=True)))
        errors = _errors(logits, self._logits[index])
        if self._dtype == torch.float32:
            return bool(errors.max() <= _FLOAT32_ERROR)
        # The median, since rounding moves a few tokens' logits far more than the others'.
        is_usual = bool(errors.median() <= _USUAL_16_BIT_ERROR)
        if lockstep.largest(not is_usual) == [False]:  # The second pass needs every rank.
            return True
        exact, rounded = (each[index] for each in self._exact_and_rounded)
        models_own = _errors(rounded, exact).median().nan_to_num()
        allowed = (2 * models_own).clamp(_USUAL_16_BIT_ERROR, _LARGEST_16_BIT_ERROR)
        return bool(_errors(logits, exact).median() <= allowed)

    @cached_property
    def _exact_and_rounded(self) -> tuple[Tensor, Tensor]:
        """The model's logits when it computes in float32, and when it computes in 16 bits."""
        model = self._model
        ids = torch.tensor(self.sequences, device=model.device)
        forward = partial(model, input_ids=ids, use_cache=False, **self._inputs)
        with self._attention(), _whole_layers(model), float32_activations(model):
            if model.dtype == self._dtype or isinstance(model, FSDPModule):
                return forward().logits, self._logits
            # When all weights are trained, the model holds them in float32.
            with torch.autocast(model.device.type, self._dtype, cache_enabled=False):
                return self._logits, forward().logits


def _errors(logits: Tensor, expected: Tensor) -> Tensor:
    """Each row's relative error. Adding a constant to a row's logits is no error."""
    logits, expected = (x.float() - x.float().mean(1, keepdim=True) for x in (logits, expected))
    return (logits - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)


@contextmanager
def _whole_layers(model: Any) -> Iterator[None]:
    """While a layer runs, undo its tensor and expert parallelism, which its code cannot do."""
    replaced: dict[Any, list[tuple[dict[str, Any], str, DTensor]]] = {}

    def gather(layer: Any, _inputs: Any) -> None:
        replaced[layer] = [
            (module._parameters, name, part)
            for module in layer.modules()
            for name, part in module._parameters.items()
            if isinstance(part, DTensor) and not fsdp.is_sharded(part)
        ]
        for holder, name, part in replaced[layer]:
            with lockstep.collective():
                holder[name] = torch.nn.Parameter(part.full_tensor(), requires_grad=False)

    def put_back(layer: Any, *_: Any) -> None:
        for holder, name, part in replaced.pop(layer, ()):
            holder[name] = part

    kinds = GradientCheckpointingLayer | FSDPModule
    layers: list[Any] = [m for m in model.modules() if isinstance(m, kinds) and m is not model]
    with ExitStack() as hooks:
        for layer in layers:  # Both come between FSDP2's own hooks.
            hooks.enter_context(layer.register_forward_pre_hook(gather))
            hook = layer.register_forward_hook(put_back, prepend=True, always_call=True)
            hooks.enter_context(hook)
        yield


@contextmanager
def _eager_attention(model: Any) -> Iterator[None]:
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    before = [config._attn_implementation for config in configs]
    try:
        for config in configs:
            config._attn_implementation_internal = "eager"
        yield
    finally:
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation_internal = name
