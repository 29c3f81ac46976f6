"""The inside of a worker process: a learner rank, a sampler, or both.

The driver calls a `Host`'s methods by dotted paths, such as `rank.save` or `rollouts.add`.
Everything runs on one event loop. A call to the learner pauses sampling between two tokens, so the
two never use the device at once, and no collective call waits for more than a token. Sampling and
loading the sampler are never collective.
"""

import inspect
import logging
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, distributed
from transformers.utils import logging as transformers_logging

from covey.backends import local
from covey.backends.distributed import ROLE_VARIABLE, network
from covey.backends.distributed.rank import Rank, snapshot_dtype
from covey.backends.distributed.request_queue import RequestQueue
from covey.backends.spec import BackendSpec
from covey.contracts import Loss
from covey.engine.assembly import Engine
from covey.errors import InputError
from covey.kernels import hardware
from covey.models.sharding import lockstep
from covey.models.sharding.layout import Layout, Mesh
from covey.runtime import rpc
from covey.runtime.hosts import is_loopback
from covey.types import Logprobs, TrainSequence, Weights

_SAMPLER_FACTS = ("sampler_precision", "cuda_graphs")
_SAMPLER_COPIES = 2
"""While a sampler takes new weights, it holds both versions in the form that it computes with."""


@dataclass(frozen=True)
class Role:
    """What one worker does in the run."""

    rank: int | None
    """None for a replica, which only samples."""
    layout: Layout
    samples: bool
    overlaps: bool
    logs_loading: bool = True
    """Whether it logs warnings while loading the model. All would log the same ones."""


class Host:
    """The object that a worker serves to the driver.

    The driver calls `prepare`, `take_device`, `listen` (on rank 0), `open` and `start`, in turn.
    """

    def __init__(self, address: str) -> None:
        """If this worker is rank 0, the other ranks find it at `address`."""
        self._address = address
        self._learning: Engine | None = None
        self._sampling: Engine | None = None
        """The learner's engine if that holds the whole model, and else one that only samples."""
        self._received: dict[str, Tensor] = {}
        self._received_bases: dict[str, Tensor] = {}
        self._int8_source: Weights | None = None
        """The weights that an int8 sampler has rounded, which evaluation needs as they were."""
        self.rollouts = RequestQueue()
        self.evaluation = RequestQueue()

    async def answer(self, call: bytes) -> bytes:
        """Run one pickled call, and return the pickled result or exception."""
        try:
            method, arguments = rpc.loads(call)
            result = attrgetter(method)(self)(*arguments)
            return rpc.dumps(await result if inspect.isawaitable(result) else result)
        except Exception as error:
            return rpc.dumps(rpc.picklable_error(error))

    def prepare(self, path: list[str], folder: str) -> str:
        """Adopt the driver's import path and working directory. Returns the machine's name."""
        os.environ[ROLE_VARIABLE] = "worker"
        os.dup2(2, 1)  # Standard output is the driver's, for `--json`.
        sys.stdout = sys.stderr  # A worker ends by being killed, which would lose a buffer.
        sys.path += [entry for entry in path if entry not in sys.path]
        with suppress(OSError):
            os.chdir(folder)
        transformers_logging.disable_progress_bar()
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        # On every rank, it would warn that a gather over two mesh dimensions takes two calls.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
        return socket.gethostname()

    def take_device(self, name: str, dtype: str, local_workers: int) -> tuple[int, torch.dtype]:
        """Choose the device. Returns this worker's share of its memory, and the compute dtype."""
        self._device = device = _take_device(name)
        self._share = 1 if device.type == "cuda" else 1 / local_workers
        memory = int(hardware.total_memory(device) * self._share)
        return memory, hardware.choose_dtype(dtype, device)

    def listen(self) -> tuple[str, int]:
        """On rank 0: open the store where the ranks meet, and return its address and port."""
        if self._device.type == "mps":
            raise InputError(
                'learner.workers: ranks cannot share an Apple GPU. Set device = "cpu".'
            )
        self._store = network.open_store(self._address)
        return self._address, self._store.port

    def open(
        self, spec: BackendSpec, role: Role, store: tuple[str, int] | None
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Meet the other ranks at `store`, and load the model. Returns facts and the summary."""
        self._spec, self._role = spec, role
        logging.getLogger("covey").setLevel(logging.WARNING if role.logs_loading else logging.ERROR)
        self._mesh = self._meet(*store, role.rank) if store and role.rank is not None else None
        # First, since trained weights load in float32 and are then dropped.
        if role.rank is None or (role.samples and role.layout.splits_model):
            self._sampling = self._load_for_sampling()
        if role.rank is not None:
            self._learning = self._load_for_learning()
        engine = self._learning or self._sampling
        assert engine is not None
        if role.samples or not role.layout.splits_model:
            self._sampling = self._sampling or engine
        sampling = self._sampling or engine
        facts = {**engine.describe(), **{key: sampling.describe()[key] for key in _SAMPLER_FACTS}}
        return facts, local.summary(spec.settings, engine, sampling)

    def start(self, memory: int) -> None:
        """Build the learner and the sampler.

        Every rank gets the same `memory` budget, so that a resumed run cuts its batches as before.
        """
        role = self._role
        logging.getLogger("covey").setLevel(logging.WARNING)  # From here on, warnings differ.
        for engine in filter(None, (self._learning, self._sampling)):
            engine.budget = replace(engine.budget, memory=memory)
        if self._learning and role.rank is not None:
            self.rank = Rank(self._learning, self._spec, role.rank, self._mesh)
        if self._sampling and role.samples:
            self.rollouts.sampler = self._sampling.sampler()

    def receive(self, tensors: Mapping[str, Tensor], merged: Mapping[str, Tensor]) -> None:
        """Weight sync in pieces: keep these parts of a `Weights` for the next `load`."""
        self._received |= {name: tensor.to(self._device) for name, tensor in tensors.items()}
        self._received_bases |= merged

    async def load(self, weights: Weights) -> None:
        """Weight sync: make the sampler use these weights, with any that it has received."""
        await self.rollouts.clear()
        await self.evaluation.clear()
        engine, sampler = self._sampling, self.rollouts.sampler
        assert engine is not None and sampler is not None
        self.receive(weights.tensors, weights.merged)
        loaded, bases = Weights(weights.version, self._received), self._received_bases
        self._received, self._received_bases = {}, {}
        if engine is not self._learning:  # A learner's engine has made the merges itself.
            self.evaluation.sampler = None
            self._int8_source = loaded if engine.int8 else None
            if bases:
                engine.rebase(bases)
        if loaded.tensors.keys() != engine.trained.parameters.keys():
            raise InputError('sampler.sync: merging changes this model\'s layout. Use "adapter".')
        sampler.load(loaded)

    async def load_held(self, key: int) -> None:
        """Weight sync on a rank: make the sampler use a snapshot that `Rank.hold` has kept."""
        await self.load(self.rank.held(key))

    async def evaluate(self, version: int) -> None:
        """Prepare the `evaluation` queue, which samples in the learner's precision.

        It has the learner's weights if the model is whole here, and else those last loaded.
        """
        await self.evaluation.clear()
        engine = self._sampling
        assert engine is not None
        if engine is self._learning:
            self.evaluation.sampler = engine.exact_sampler(version)
        elif self._int8_source:
            self.evaluation.sampler = engine.exact_sampler(version, self._int8_source.tensors)
        else:
            self.evaluation.sampler = self.rollouts.sampler

    def backward(self, batch: Sequence[TrainSequence], loss: Loss) -> list[Logprobs]:
        self.evaluation.sampler = None  # Evaluation is over, and its weights take room.
        return self.rank.backward(batch, loss)

    def release_memory(self) -> None:
        hardware.release_memory()

    def ping(self) -> None:
        """Do nothing. The reply shows that the worker is alive."""

    def _load_for_sampling(self) -> Engine:
        """A whole model with no learner. `load` brings its trained weights."""
        # Half a copy, beyond the one whose room it gets back below.
        options = {"overlaps": self._role.overlaps, "copies": 0.5, "share": self._share}
        engine = local.engine(self._spec, **options)
        for parameter in engine.trained.parameters.values():
            parameter.data = parameter.data.new_zeros(()).expand_as(parameter)
        return engine

    def _load_for_learning(self) -> Engine:
        """This rank's part of the model, with room kept for the optimizer and for weight sync."""
        spec, role, layout = self._spec, self._role, self._role.layout
        # In float32 copies of the trained weights that this rank holds. ZeRO-2 shards the moments,
        # with a copy of the weights and of their summed gradient.
        optimizer = 4 / layout.ranks if layout.strategy == "deepspeed" else 2
        gradient = cast = 1
        copies = gradient + optimizer + cast + spec.reference
        snapshots, reserved = role.samples * (1 + role.overlaps), 0
        if self._sampling:
            itemsize = snapshot_dtype(spec.settings.lora, self._sampling.dtype).itemsize
            reserved = (snapshots + _SAMPLER_COPIES) * itemsize * self._sampling.trained_weights
            spec = replace(spec, precision="same")
        else:
            copies += snapshots
        return local.engine(
            spec,
            mesh=self._mesh,
            overlaps=role.overlaps,
            copies=copies,
            reserved=reserved,
            share=self._share,
        )

    def _meet(self, address: str, port: int, rank: int) -> Mesh:
        """Create every process group, so that a fault of the network shows before any loading."""
        if is_loopback(address):
            os.environ.update(network.LOOPBACK_COLLECTIVES)
        device, layout = self._device, self._role.layout
        # The driver gives up first, and says why.
        timeout = timedelta(seconds=self._spec.settings.learner.timeout + 600)
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=distributed.TCPStore(address, port) if rank else self._store,
            rank=rank,
            world_size=layout.ranks,
            timeout=timeout,
            device_id=device if device.type == "cuda" else None,
        )
        if layout.splits_model:
            lockstep.connect()
        mesh = Mesh.build(layout, device.type)
        mesh.set_timeout(timeout)  # Otherwise NCCL ends a rank that has waited for 10 minutes.
        return mesh


def _take_device(name: str) -> torch.device:
    """Choose this worker's device. On CUDA, that is the GPU numbered `LOCAL_RANK`."""
    index = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if name in ("auto", "cuda") and torch.cuda.is_available():
        if index >= (count := torch.cuda.device_count()):
            raise InputError(
                f"learner.workers: {socket.gethostname()} has more ranks than its {count} GPUs. "
                "Start one rank for each GPU."
            )
        torch.cuda.set_device(index)
    return hardware.choose_device(name)
