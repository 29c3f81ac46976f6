"""Router replay: record the experts that a mixture of experts picks, and force them again."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covey.errors import InputError

NOT_FORCED = -1
"""In routes, marks a token whose experts the router chooses freely."""

_Gates = Callable[[Any, Tensor, Tensor], Tensor]
"""Maps a router, its logits [N, experts] and chosen experts [N, k] to gate values [N, k]."""


def _softmax_gates(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    if getattr(router, "norm_topk_prob", True):
        return logits.gather(1, experts).softmax(-1)
    return logits.softmax(-1).gather(1, experts)


def _sigmoid_gates(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    gates = logits.gather(1, experts).sigmoid()
    if router.norm_topk_prob:
        gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
    return gates * router.routed_scaling_factor


_KINDS: dict[str, tuple[str, _Gates]] = {
    "MixtralTopKRouter": ("Mixtral", _softmax_gates),
    "Qwen2MoeTopKRouter": ("Qwen2-MoE", _softmax_gates),
    "Qwen3MoeTopKRouter": ("Qwen3-MoE", _softmax_gates),
    "OlmoeTopKRouter": ("OLMoE", _softmax_gates),
    "GptOssTopKRouter": ("gpt-oss", _softmax_gates),
    "DeepseekV3TopkRouter": ("DeepSeek-V3", _sigmoid_gates),
    "Glm4MoeTopkRouter": ("GLM-4-MoE", _sigmoid_gates),
}
"""By router class, its family and gate function. Each router returns (logits, gates, experts)."""


class _ThreadState(threading.local):
    """What this thread's forward pass is recording or forcing."""

    recorded: list[Tensor] | None = None
    forced: Tensor | None = None


class Routers:
    """Hooks on a model's routers. Routes are [tokens, routed layers, experts per token]."""

    def __init__(self, model: Any) -> None:
        routers = _find(model)
        self._shape = (len(routers), routers[0].top_k)
        self._state = _ThreadState()
        for layer, router in enumerate(routers):
            _, gates_of = _KINDS[type(router).__name__]
            router.register_forward_hook(partial(self._hook, layer, gates_of))

    def record(self, forward: Callable[[], Any]) -> tuple[Any, Tensor]:
        """Run a forward pass, and return its result and its int16 routes."""
        recorded: list[Tensor] = []
        self._state.recorded = recorded
        try:
            return forward(), torch.stack(recorded, dim=1).to(torch.int16)
        finally:
            self._state.recorded = None

    @contextmanager
    def forcing(self, routes: Tensor | None) -> Iterator[None]:
        """Make the routers choose these experts, within the block and on this thread."""
        before, self._state.forced = self._state.forced, routes
        try:
            yield
        finally:
            self._state.forced = before

    def padded(self, routes: Sequence[Tensor | None], lengths: Sequence[int]) -> Tensor:
        """Concatenate the sequences' routes, for a batch that is padded on the right."""
        table = torch.full(
            (len(lengths), max(lengths), *self._shape), NOT_FORCED, dtype=torch.int16
        )
        for row, seq_routes, length in zip(table, routes, lengths, strict=True):
            if seq_routes is None:
                continue
            if len(seq_routes) < length or seq_routes.shape[1:] != self._shape:
                raise ValueError(
                    f"Routes {tuple(seq_routes.shape)} do not cover {length, *self._shape}."
                )
            row[:length] = seq_routes[:length]
        return table.flatten(0, 1)

    def _hook(self, layer: int, gates_of: _Gates, router: Any, _inputs: Any, output: Any) -> Any:
        logits, gates, experts = output
        if self._state.forced is not None:
            forced = self._state.forced[:, layer].to(experts)
            experts = torch.where(forced == NOT_FORCED, experts, forced)
            gates = gates_of(router, logits.float(), experts).to(gates.dtype)
        if self._state.recorded is not None:
            self._state.recorded.append(experts)
        return logits, gates, experts


def _find(model: Any) -> list[Any]:
    if routers := [module for module in model.modules() if type(module).__name__ in _KINDS]:
        return routers
    if any("expert" in name for name, _ in model.named_modules()):
        known = ", ".join(family for family, _ in _KINDS.values())
        raise refusal(model, f"routes in a way that covey cannot replay (it knows {known})")
    raise refusal(model, "is no mixture of experts, so it has no routes to replay")


def refusal(model: Any, why: str) -> InputError:
    """The error for a model that cannot use router replay."""
    return InputError(f"algorithm.router_replay: {type(model).__name__} {why}. Set it to false.")
