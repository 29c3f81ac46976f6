"""One rank of the learner, as the driver's `RemoteLearner` calls it."""

import socket
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from pathlib import Path

import torch

from covey.backends.distributed.zero import Zero2Optimizer
from covey.backends.spec import BackendSpec
from covey.config.settings import LoraSettings
from covey.contracts import Loss
from covey.engine.assembly import Engine
from covey.engine.optimizer import Optimizer
from covey.errors import InputError
from covey.kernels import hardware
from covey.models.dtensors import gathered
from covey.models.multimodal import trained_towers
from covey.models.sharding.layout import Mesh
from covey.models.streaming import NamedTensors
from covey.types import Logprobs, TrainSequence, Weights


class Rank:
    """One rank of the learner, whose optimizer spans all ranks.

    If the model is split, every method but `held` is collective. Otherwise only `step` and `save`
    are, and rank 0 does by itself what writes or sends the weights.
    """

    def __init__(self, engine: Engine, spec: BackendSpec, rank: int, mesh: Mesh | None) -> None:
        """A lone rank has no `mesh`."""
        self._engine, self._rank, self._lora = engine, rank, spec.settings.lora
        self._is_split = bool(mesh and mesh.layout.splits_model)
        self._repeats_share = bool(mesh and rank % mesh.layout.tensor_parallel)
        parameters, settings = engine.trained.parameters, spec.settings.optimizer
        if mesh and mesh.layout.strategy == "deepspeed":
            self._optimizer: Optimizer = Zero2Optimizer(parameters, settings)
        else:
            self._optimizer = Optimizer(parameters, settings, mesh)
        self.learner = engine.learner(self._optimizer, reference=spec.reference)
        self._held: dict[int, Weights] = {}

    def logprobs(self, batch: Sequence[TrainSequence], reference: bool) -> list[Logprobs]:
        return self._once_per_share(self.learner.logprobs(batch, reference=reference))

    def backward(self, batch: Sequence[TrainSequence], loss: Loss) -> list[Logprobs]:
        return self._once_per_share(self.learner.backward(batch, loss))

    def hold(self, key: int, version: int, wanted: Collection[int]) -> None:
        """Keep a snapshot of the weights under `key`, and drop those that are not `wanted`."""
        self._held = {other: self._held[other] for other in wanted}
        if self._is_split and not self._lora.rank:
            with hardware.needed_for("copying the trained weights"):
                self._held[key] = Weights(version, dict(self._trained_tensors()))
        else:
            self._held[key] = self.learner.weights(version)

    def held(self, key: int) -> Weights:
        return self._held[key]

    def current_weights(self, version: int) -> Weights | None:
        """On rank 0, the trained weights. Sending them copies them, so they need no snapshot."""
        if self._is_split:
            weights = self.learner.weights(version)
        else:
            trained = self._engine.trained
            tensors = {name: parameter.detach() for name, parameter in trained.parameters.items()}
            weights = Weights(version, tensors, dict(trained.merged))
        return None if self._rank else weights

    def send_to_replicas(
        self, send: Callable[[NamedTensors, NamedTensors], None], merged: bool
    ) -> None:
        """On rank 0, call `send` with streams of a replica's `Weights.tensors` and `.merged`.

        With `merged`, the tensors are the whole policy. Otherwise they are the trained ones.
        """
        trained, dtype = self._engine.trained, self._engine.dtype
        if merged and (towers := trained_towers(self._engine.model)):
            raise InputError(
                f"sampler.sync: replicas cannot take a merged {towers[0]}, which lora.targets "
                'names. Use "adapter".'
            )
        if merged:
            self.learner.send_weights(lambda policy: send(policy, iter(())), dtype, as_saved=False)
            return
        bases = ((name, gathered(tensor)) for name, tensor in trained.merged.items())
        if self._rank == 0:
            send(self._trained_tensors(), bases)
        else:
            for _ in chain(self._trained_tensors(), bases):  # Take part in the gathers.
                pass

    def save(self, folder: Path) -> None:
        if self._is_split or self._rank == 0:
            self.learner.save(self._require_visible(folder))
        else:
            self._optimizer.state()  # Under ZeRO-2, rank 0 gathers this in `save`.

    def load(self, folder: Path) -> None:
        self.learner.load(self._require_visible(folder))

    def export(self, folder: Path) -> None:
        self.learner.export(self._require_visible(folder))

    def _once_per_share(self, scores: list[Logprobs]) -> list[Logprobs]:
        """Of the tensor-parallel ranks that have computed the same scores, the first replies."""
        return [] if self._repeats_share else scores

    def _trained_tensors(self) -> NamedTensors:
        """The trained weights as a sampler needs them, each gathered and copied in its turn."""
        matrix_dtype = snapshot_dtype(self._lora, self._engine.dtype)
        for name, parameter in self._engine.trained.parameters.items():
            dtype = matrix_dtype if parameter.ndim > 1 else parameter.dtype
            yield name, gathered(parameter.detach().to(dtype, copy=True))

    def _require_visible(self, folder: Path) -> Path:
        if not folder.is_dir():
            raise InputError(
                f"out: learner rank {self._rank} on {socket.gethostname()} cannot see {folder}. "
                "Put the run folder on a file system that all nodes share."
            )
        return folder


def snapshot_dtype(lora: LoraSettings, compute_dtype: torch.dtype) -> torch.dtype:
    """The narrowest dtype in which a sampler can take trained matrices and lose nothing."""
    return torch.float32 if lora.rank else compute_dtype
