"""The `Network` of a split model: the fast or the general path, bound anew for each micro-batch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from covey.kernels.native import heap
from covey.kernels.prefix_tree import Bundle, Tokens
from covey.models.dtensors import local_shard
from covey.models.loading import trained_parameters
from covey.models.network import CacheCapacity, Images, Network, Policy, Routes
from covey.models.sharding import fsdp


class ShardedNetwork:
    """Runs a network whose policies read their weights from the model's own modules.

    It only learns and scores, and every rank must make every pass.
    """

    def __init__(self, model: Any, inner: Network) -> None:
        self.model, self.inner = model, inner
        self.kernels, self.lock, self.has_routes = inner.kernels, inner.lock, inner.has_routes
        self.parameters = trained_parameters(model)
        gathered = fsdp.gathered_parameters(model)
        self.anchor = torch.zeros((), device=model.device, requires_grad=True)
        """Added to the hidden states. FSDP2 reduces nothing unless a gradient passes through it."""
        self.leaves = [self.anchor, *(gathered[name] for name in self.parameters)]
        """The tensors that a backward pass must reach, for `parameters` to get their gradients."""
        self.reached: set[str] = set()
        """The parameters that this rank's last micro-batch gave a gradient."""
        for name in self.parameters:
            gathered[name].register_post_accumulate_grad_hook(partial(_note, self.reached, name))

    def bind(self, tensors: Mapping[str, Tensor], *, int8: bool = False) -> "ShardedPolicy":
        """`tensors` are split as the parameters are."""
        return ShardedPolicy(self, tensors)

    def load_tower(self) -> None:
        self.inner.load_tower()

    def refresh(self) -> None:
        """Do nothing, since no copy of a weight is kept."""

    def split(self, bundles: Sequence[Bundle], *, limit: int, enough: int) -> list[list[int]]:
        return self.inner.split(bundles, limit=limit, enough=enough) if bundles else []

    def count_tokens(self, sequences: Sequence[Tokens]) -> int:
        return self.inner.count_tokens(sequences) if sequences else 0


def _note(reached: set[str], name: str, _parameter: Tensor) -> None:
    reached.add(name)


class ShardedPolicy:
    """A split model's `Policy`, which computes only inside `micro_batch`."""

    _inner: Policy

    def __init__(self, network: ShardedNetwork, tensors: Mapping[str, Tensor]) -> None:
        self._network = network
        self._tensors = tensors

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        """Around one forward pass, its logits and its backward pass. It leaves nothing gathered."""
        network = self._network
        pairs = [
            (local_shard(parameter), local_shard(self._tensors[name]))
            for name, parameter in network.parameters.items()
        ]
        # FSDP2 gathers from the parameters' own memory, so the reference's values have to go there.
        others = [(own, other) for own, other in pairs if own.data_ptr() != other.data_ptr()]
        network.reached.clear()
        _swap(others)
        try:
            # A CPU's heap would keep the room of freed weights, in between the activations.
            with heap.mapping_large_blocks():
                yield
        finally:
            vars(self).pop("_inner", None)
            fsdp.release(network.model)
            _swap(others)
            for leaf, own in zip(network.leaves[1:], network.parameters.values(), strict=True):
                if leaf is not own:  # A failed pass may have left a gradient unreduced.
                    leaf.grad = None

    def hidden_states(
        self,
        sequences: Sequence[Tokens],
        *,
        recompute: bool = False,
        routes: Routes = (),
        images: Images = (),
    ) -> tuple[Tensor, list[Tensor]]:
        def run() -> tuple[Tensor, list[Tensor]]:
            self._inner = inner = self._network.inner.bind({})
            hidden_states, rows = inner.hidden_states(
                sequences, recompute=recompute, routes=routes, images=images
            )
            return hidden_states + self._network.anchor, rows

        return fsdp.call(self._network.model, run)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._inner.logits(hidden_states)

    def decoding(self, capacity: CacheCapacity) -> NoReturn:
        raise TypeError("A model that is split between ranks cannot sample.")

    def weights(self) -> list[Tensor]:
        return list(self._tensors.values())


def _swap(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Exchange each pair's float32 values. It needs no memory, so it cannot fail half-way."""
    for pair in pairs:
        first, second = (tensor.view(torch.int32) for tensor in pair)
        first ^= second
        second ^= first
        first ^= second
