"""The inside of a worker: an engine, and the rank or the replica that uses it.

All of it runs on one event loop. A call to the learner pauses sampling between two tokens, so the
two never touch the engine at once, and no collective call waits for more than a token.
"""

import inspect
import logging
import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
from torch import distributed
from transformers.utils import logging as transformers_logging

from covey.backends import local
from covey.backends.distributed import network, strategies, torchrun
from covey.backends.distributed.lane import RequestQueue
from covey.backends.distributed.rank import Rank
from covey.backends.spec import BackendSpec
from covey.errors import InputError
from covey.kernels import hardware
from covey.runtime import rpc
from covey.types import Weights


@dataclass(frozen=True)
class Role:
    rank: int | None
    """None for a replica, which only samples."""
    ranks: int
    strategy: str | None
    samples: bool
    overlaps: bool
    neighbours: int
    """Workers on its machine, itself included."""
    speaks: bool = True
    """Whether it warns as it loads the model."""


class Host:
    """Its methods down to `join` are called once each, in this order."""

    def __init__(self, address: str) -> None:
        """If this is rank 0, the others find it at `address`."""
        self._address = address
        self.rollouts = RequestQueue()

    async def answer(self, call: bytes) -> bytes:
        try:
            method, arguments = rpc.loads(call)
            result = attrgetter(method)(self)(*arguments)
            return rpc.dumps(await result if inspect.isawaitable(result) else result)
        except Exception as error:
            return rpc.dumps(rpc.picklable_error(error))

    def settle(self, path: list[str], folder: str) -> str:
        """Find the user's code and files as the driver does. Returns the machine's name."""
        os.environ[torchrun.ROLE] = "worker"
        os.dup2(2, 1)  # Standard output is the driver's, for `--json`.
        sys.stdout = sys.stderr  # A worker ends by being killed, which would lose a buffer.
        sys.path += [entry for entry in path if entry not in sys.path]
        with suppress(OSError):
            os.chdir(folder)
        transformers_logging.disable_progress_bar()
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        return socket.gethostname()

    def open(self, needs: BackendSpec, role: Role) -> tuple[dict[str, Any], dict[str, str]]:
        """Load the model. Returns the engine's facts and its lines of the summary."""
        self._needs, self._role, settings = needs, role, needs.settings
        # All would say the same about the model. From `join` on, each has troubles of its own.
        logging.getLogger("covey").setLevel(logging.WARNING if role.speaks else logging.ERROR)
        device = _take_device(settings.device, role.ranks)
        copies = 0.5  # A replica's, beyond the room that it gets back in `join`.
        if role.rank is not None:
            dtype = hardware.choose_dtype(settings.dtype, device)
            matrices = torch.float32 if settings.lora.rank else dtype
            snapshots = needs.reference + role.samples * (1 + role.overlaps)
            copies = strategies.copies(role.strategy, role.ranks, snapshots, matrices)
        share = 1 if device.type == "cuda" else 1 / role.neighbours
        self._engine = local.engine(needs, overlaps=role.overlaps, copies=copies, share=share)
        return dict(self._engine.describe()), local.summary(settings, self._engine)

    def listen(self) -> tuple[str, int]:
        """On rank 0: open the place where the ranks meet."""
        self._store = network.open_store(self._address)
        return self._address, self._store.port

    def join(self, place: tuple[str, int] | None, memory: int) -> None:
        """All take the same budget, so that a resumed run cuts its batches as before."""
        engine, role = self._engine, self._role
        logging.getLogger("covey").setLevel(logging.WARNING)
        engine.budget = replace(engine.budget, memory=memory)
        if role.rank is not None:
            if place:
                self._meet(*place, role.rank)
            self.rank = Rank(engine, self._needs, role.rank, role.strategy)
        else:
            for parameter in engine.trained.parameters.values():  # `load` brings the real ones.
                parameter.data = parameter.data.new_zeros(()).expand_as(parameter)
        if role.samples:
            self.rollouts.sampler = engine.sampler()

    async def load(self, weights: Weights) -> None:
        await self.rollouts.clear()
        if weights.merged and self._role.rank is None:  # A rank has made these merges itself.
            self._engine.rebase(weights.merged)
        if weights.tensors.keys() != self._engine.trained.parameters.keys():
            raise InputError('sampler.sync: merging changes this model\'s layout. Use "adapter".')
        tensors = {name: t.to(self._engine.device) for name, t in weights.tensors.items()}
        assert self.rollouts.sampler is not None
        self.rollouts.sampler.load(Weights(weights.version, tensors))

    async def load_held(self, key: int) -> None:
        await self.load(self.rank.held(key))

    def ping(self) -> None:
        """A reply shows that it lives."""

    def _meet(self, address: str, port: int, rank: int) -> None:
        if network.is_loopback(address):
            os.environ.update(network.LOOPBACK_COLLECTIVES)
        device = self._engine.device
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=distributed.TCPStore(address, port) if rank else self._store,
            rank=rank,
            world_size=self._role.ranks,
            # The driver gives up first, and says why.
            timeout=timedelta(seconds=self._needs.settings.learner.timeout + 600),
            device_id=device if device.type == "cuda" else None,
        )


def _take_device(name: str, ranks: int) -> torch.device:
    index = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if name in ("auto", "cuda") and torch.cuda.is_available():
        if index >= (count := torch.cuda.device_count()):
            raise InputError(
                f"learner.workers: {socket.gethostname()} has more ranks than its {count} GPUs. "
                "Start one rank for each GPU."
            )
        torch.cuda.set_device(index)
    device = hardware.choose_device(name)
    if device.type == "mps" and ranks > 1:
        raise InputError('learner.workers: ranks cannot share an Apple GPU. Set device = "cpu".')
    return device
