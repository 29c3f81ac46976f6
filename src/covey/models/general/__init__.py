"""The general path: the fallback that runs any causal model through its own forward pass.

It pads the learner's batches, shares nothing between sequences, and computes every turn's history
again. `fast/probe.py` decides which models need it.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from covey.errors import InputError
from covey.kernels.hardware import is_out_of_memory
from covey.kernels.prefix_tree import Bundle, Tokens
from covey.kernels.reference import Kernels
from covey.models.general.decoding import (
    CachedDecoding,
    UncachedDecoding,
    cache_is_exact,
    cached_forward,
)
from covey.models.logits import PROBE, Transform, agree, plain_logits, plain_pass
from covey.models.multimodal import cannot_take_images
from covey.models.network import CacheCapacity, Decoding, Images, Routes
from covey.models.sharding import fsdp
from covey.runtime.plugins import explain


class GeneralNetwork:
    """The general path's `Network`. It probes the model to find which optimisations are exact.

    Every policy swaps its tensors into the same modules, so forward passes take turns under `lock`.
    """

    has_routes = False

    def __init__(
        self,
        model: Any,
        kernels: Kernels,
        dtype: torch.dtype,
        reason: str,
        *,
        sharded: bool = False,
    ) -> None:
        """`reason` is why the model cannot take the fast path.

        FSDP2 swaps and casts a `sharded` model's weights itself. Such a model never samples.
        """
        self._reason = reason
        self.lock: AbstractContextManager[Any] = threading.RLock()
        self.kernels = kernels
        self.model = model
        self._dtype = dtype
        names = {parameter: name for name, parameter in model.named_parameters()}
        # Where each trained parameter is held. A tied weight has several holders and one name.
        self.slots = [
            (module._parameters, key, names[parameter])
            for module in model.modules()
            for key, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad and not sharded
        ]
        # `ShardedPolicy` runs FSDP2's hooks on the whole model, so they must not run again.
        self.forward = model.forward if sharded else model
        self.transform: Transform | None = None
        """What follows the output layer. If None, `hidden_states` returns whole logits."""
        self.arguments = set(inspect.signature(model.forward).parameters)
        with torch.no_grad():
            fsdp.gather_root(model)
            self._check_runs()
            if not self._is_causal(dtype if sharded else model.dtype):
                raise InputError(
                    f"model: this {type(model).__name__} looks at later tokens, so it cannot be "
                    "sampled from. Use a causal language model."
                )
            if plain := plain_pass(model, [PROBE]):
                self.transform = plain.transform
            forward = partial(cached_forward, model, self.arguments)
            self.caches = not sharded and cache_is_exact(model, forward)

    def bind(self, tensors: Mapping[str, Tensor], *, int8: bool = False) -> "GeneralPolicy":
        return GeneralPolicy(self, {name: t.to(self._dtype) for name, t in tensors.items()})

    def load_tower(self) -> None:
        raise cannot_take_images(self.model, f"they need the fast path, and {self._reason}")

    def refresh(self) -> None:
        """Do nothing, since the model's forward pass always reads its current weights."""

    def split(self, bundles: Sequence[Bundle], *, limit: int, enough: int) -> list[list[int]]:
        """Batch sequences of similar length together, since each is padded to the longest."""
        widths = [max(map(len, bundle)) for bundle in bundles]
        batches: list[list[int]] = []
        rows = 0
        for index in sorted(range(len(bundles)), key=lambda i: -widths[i]):
            rows += len(bundles[index])
            if not batches or rows * widths[batches[-1][0]] > min(limit, enough):
                batches.append([])
                rows = len(bundles[index])
            batches[-1].append(index)
        return batches

    def count_tokens(self, sequences: Sequence[Tokens]) -> int:
        return len(sequences) * max(map(len, sequences))

    def _is_causal(self, dtype: torch.dtype) -> bool:
        """Whether changing later tokens leaves the earlier logits unchanged."""
        first, second = (plain_logits(self.model, ids)[:4] for ids in (PROBE, PROBE[:4] * 2))
        return agree(first, second, dtype)

    def _check_runs(self) -> None:
        policy = self.bind({name: holder[key] for holder, key, name in self.slots})
        try:
            policy.hidden_states([PROBE])
        except (RuntimeError, TypeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            advice = "" if self._dtype == torch.float32 else ' Try dtype = "float32".'
            raise InputError(f"model: its forward pass fails.{advice}\n{explain(error)}") from None


class GeneralPolicy:
    """The general path's `Policy`. A hook before the output layer captures the hidden states."""

    def __init__(self, network: GeneralNetwork, tensors: Mapping[str, Tensor]) -> None:
        self._network = network
        self._model = network.model
        self._tensors = tensors

    def hidden_states(
        self,
        sequences: Sequence[Tokens],
        *,
        recompute: bool = False,
        routes: Routes = (),
        images: Images = (),
    ) -> tuple[Tensor, list[Tensor]]:
        if routes:
            raise ValueError("The general path cannot replay routes.")
        if images:
            self._network.load_tower()
        # Padding on the right needs no mask: no real token can see it.
        longest, device = max(map(len, sequences)), self._model.device
        padded = [tokens + tokens[-1:] * (longest - len(tokens)) for tokens in sequences]
        call, intercepted = self._call, []

        def intercept(_module: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            intercepted.append(inputs[0])
            return inputs[0][:, :1]

        with self._network.lock, ExitStack() as changes:
            if self._network.transform:
                layer = self._model.get_output_embeddings()
                changes.callback(layer.register_forward_pre_hook(intercept).remove)
            if recompute:
                changes.enter_context(self._recomputing(call))
            ids = torch.tensor(padded, device=device)
            logits = call(self._network.forward, input_ids=ids, use_cache=False).logits
        rows = torch.arange(ids.numel(), device=device).view_as(ids)
        hidden_states = intercepted[0] if intercepted else logits
        return hidden_states.flatten(0, 1), [rows[i, : len(s)] for i, s in enumerate(sequences)]

    def logits(self, hidden_states: Tensor) -> Tensor:
        if transform := self._network.transform:
            return transform(self._call(self._model.get_output_embeddings(), hidden_states))
        return hidden_states.clone()

    def decoding(self, capacity: CacheCapacity) -> Decoding:
        network, device = self._network, self._model.device
        if not network.caches:
            return UncachedDecoding(network, self, capacity.prefill_tokens)
        forward = partial(cached_forward, partial(self._call, self._model), network.arguments)
        return CachedDecoding(forward, device)

    def weights(self) -> list[Tensor]:
        return list(self._tensors.values())

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function with this policy's tensors swapped in for the trained parameters."""
        slots = self._network.slots
        with self._network.lock:
            before = [holder[key] for holder, key, _ in slots]
            try:
                for holder, key, name in slots:
                    holder[key] = self._tensors[name]
                return function(*args, **kwargs)
            finally:
                for (holder, key, _), tensor in zip(slots, before, strict=True):
                    holder[key] = tensor

    @contextmanager
    def _recomputing(self, call: Callable[..., Any]) -> Iterator[None]:
        """Turn on activation checkpointing for each decoder layer.

        `transformers`' switch works only in training mode, which would also turn dropout on.
        """
        layers = [m for m in self._model.modules() if isinstance(m, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, call, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward
