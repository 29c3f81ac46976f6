"""In a worker: one rank of the learner."""

import socket
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from covey.backends.distributed import strategies
from covey.backends.distributed.lane import RequestQueue
from covey.backends.spec import BackendSpec
from covey.contracts import Loss
from covey.engine.assembly import Engine
from covey.errors import InputError
from covey.models.checkpoint import whole_model
from covey.types import Logprobs, TrainSequence, Weights


class Rank:
    """The built-in learner, with an optimizer that spans the ranks. Only rank 0 writes files."""

    def __init__(
        self, engine: Engine, needs: BackendSpec, number: int, strategy: str | None
    ) -> None:
        """A lone rank has no `strategy`."""
        self._engine, self._needs, self._number = engine, needs, number
        settings = needs.settings
        self._spread = None
        if strategy:
            matrices = torch.float32 if settings.lora.rank else engine.dtype
            parameters = engine.trained.parameters
            self._spread = strategies.build(strategy, parameters, settings.optimizer, matrices)
        self.learner = engine.learner(self._spread or settings.optimizer, reference=needs.reference)
        self.exact = RequestQueue()
        self._held: dict[int, Weights] = {}

    def logprobs(self, batch: Sequence[TrainSequence], reference: bool) -> list[Logprobs]:
        return self.learner.logprobs(batch, reference=reference)

    def backward(self, batch: Sequence[TrainSequence], loss: Loss) -> list[Logprobs]:
        self.exact.sampler = None  # Evaluation is over, and its copy of the weights takes room.
        return self.learner.backward(batch, loss)

    async def evaluate(self, version: int) -> None:
        await self.exact.clear()
        self.exact.sampler = self._engine.exact_sampler(version)

    def hold(self, key: int, version: int, wanted: Collection[int]) -> None:
        """Take a snapshot, and let go of those that are not `wanted` any more."""
        self._held = {other: self._held[other] for other in wanted}
        self._held[key] = self.learner.weights(version)

    def held(self, key: int) -> Weights:
        return self._held[key]

    def present(self, version: int) -> Weights:
        """No snapshot, since sending copies it."""
        trained = self._engine.trained
        tensors = {name: parameter.detach() for name, parameter in trained.parameters.items()}
        return Weights(version, tensors, dict(trained.merged))

    def loading(self, version: int, merged: bool) -> tuple[str, tuple[Weights]]:
        """The call that gives a replica the present weights, so this reply can go straight on."""
        weights = self.present(version)
        if merged:
            source, lora = self._needs.source, self._needs.settings.lora
            model = whole_model(source, lora, weights.tensors, weights.merged)
            tensors = {
                name: parameter.detach().to(self._engine.dtype if parameter.ndim > 1 else None)
                for name, parameter in model.named_parameters()
            }
            weights = Weights(version, tensors)
        return "load", (weights,)

    def merge(self, step: int) -> None:
        with self._in_float32():
            self.learner.merge(step)

    def save(self, folder: Path) -> None:
        with self._in_float32():
            if self._number == 0:
                self.learner.save(self._seen(folder))
            elif self._spread:
                self._spread.state()

    def load(self, folder: Path) -> None:
        with self._in_float32():
            self.learner.load(self._seen(folder))

    def export(self, folder: Path) -> None:
        with self._in_float32():
            if self._number == 0:
                self.learner.export(self._seen(folder))

    def _in_float32(self) -> AbstractContextManager[None]:
        return self._spread.in_float32() if self._spread else nullcontext()

    def _seen(self, folder: Path) -> Path:
        if not folder.is_dir():
            raise InputError(
                f"out: learner rank {self._number} on {socket.gethostname()} cannot see {folder}. "
                "Put the run folder on a file system that all nodes share."
            )
        return folder
