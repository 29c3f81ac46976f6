"""Bring a server to an edition of the weights, from whatever it holds now."""

import asyncio
import os
import re
import secrets
import shutil
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from peft import LoraConfig
from torch import Tensor

from covey.backends.spec import BackendSpec
from covey.backends.vllm import flags
from covey.backends.vllm.server import OURS, Fault, Refusal, Server, address
from covey.config.settings import LoraSettings, Settings
from covey.errors import InputError
from covey.kernels import hardware
from covey.models import checkpoint, hub
from covey.models.checkpoint import whole_model
from covey.models.loading import CPU, load_model, load_saved
from covey.models.source import ModelSource
from covey.runtime import hub_commits
from covey.types import Weights

# Write each version of the weights where the servers can read it.


class Edition(NamedTuple):
    """One version, as an adapter or a whole model. With neither, it is the starting model."""

    version: int
    name: str
    """No other weights ever have it, so a server's caches cannot mistake one for another."""
    adapter: Path | None = None
    whole: Path | None = None


class Publisher:
    def __init__(self, source: ModelSource, settings: Settings, parent: Path) -> None:
        self._source = source
        self._launch = settings.sampler.launch or ""
        self._lora = settings.lora
        self._nf4 = bool(settings.quantize)
        # A Ray cluster's driver may lack the GPUs that its ranks have.
        device = hardware.choose_device("auto" if settings.device == "cuda" else settings.device)
        self._dtype = hardware.choose_dtype(settings.dtype, device)
        self.as_adapter = bool(
            settings.lora.rank and not settings.lora.merge and settings.sampler.sync == "adapter"
        )
        self.changes_start = bool(source.adapters) or source.module is not None or self._nf4
        """The starting model is one that no server can have been started with."""
        self.prefix = f"{OURS}{secrets.token_hex(4)}-"
        self._numbers = count()
        # Shards of one step share the run folder, each with servers of its own.
        self._folder = parent / f"{socket.gethostname()}-{os.getpid()}-{self.prefix}weights"
        self._model: Any = None
        self._writing_start = threading.Lock()
        self._start: Path | None = None
        _remove_orphans(parent)

    def publish(self, weights: Weights) -> Edition:
        name = f"{self.prefix}{next(self._numbers)}-v{weights.version}"
        edition, folder = Edition(weights.version, name), self._folder / name
        if not weights.tensors:
            return edition
        folder.mkdir(parents=True)
        if self.as_adapter:
            _write_adapter(weights.tensors, self._lora, folder)
            return edition._replace(adapter=folder)
        self._whole(weights).save_pretrained(folder)
        return edition._replace(whole=folder)

    def withdraw(self, edition: Edition) -> None:
        shutil.rmtree(self._folder / edition.name, ignore_errors=True)

    def is_start(self, root: str) -> bool:
        """Whether a server that was started with this hub id or folder has the starting model."""
        if self.changes_start:
            return False
        # Offline, vLLM names a hub model by its folder in the cache.
        name, commit = self._source.name, self._source.commit
        if f"/models--{name.replace('/', '--')}/snapshots/{commit or ''}" in root:
            return True
        if name == root:
            return self._name_means_commit
        return self._source.fingerprint == hub.fingerprint(root)

    @cached_property
    def _name_means_commit(self) -> bool:
        """Whether a server with the model's name has the run's commit. vLLM reports no commit."""
        commit = self._source.commit
        if not commit or commit in flags.with_revision(self._launch, self._source):
            return True
        if "--revision" in self._launch:
            return False
        return hub_commits.current("model", self._source.name, None) in (commit, None)

    def start(self) -> Path:
        """The starting model, written when a server first needs it."""
        with self._writing_start:
            if self._start is None:
                folder = self._folder / f"{self.prefix}start"
                if self._nf4:  # The adapter is trained beside the rounded weights.
                    model = load_saved(self._source, CPU, torch.float32, nf4=True).dequantize()
                else:
                    model = load_model(self._source, LoraSettings(rank=0), CPU, torch.float32)
                model.to(self._dtype).save_pretrained(folder)
                self._start = folder
            return self._start

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):
            self._folder.parent.rmdir()

    @torch.no_grad()
    def _whole(self, weights: Weights) -> Any:
        """A model, since only `save_pretrained` knows what its tensors are called in a file."""
        if self._model is not None:
            for name, tensor in weights.tensors.items():
                self._model.get_parameter(name).copy_(tensor)
            return self._model
        model = whole_model(
            self._source, self._lora, weights.tensors, weights.merged, nf4=self._nf4
        ).to(self._dtype)
        if not self._lora.rank:  # Every weight is replaced, so it need not be read again.
            self._model = model
        return model


def _write_adapter(tensors: Mapping[str, Tensor], lora: LoraSettings, folder: Path) -> None:
    """As PEFT saves one."""
    named = {
        "base_model.model." + re.sub(r"(\.lora_\w+)\.default", r"\1", name): tensor
        for name, tensor in tensors.items()
    }
    checkpoint.write(named, folder / "adapter_model.safetensors")
    targets = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in tensors})
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha or lora.rank, target_modules=targets)
    config.save_pretrained(folder)


def _remove_orphans(parent: Path) -> None:
    """What killed processes of this machine left behind."""
    pattern = re.compile(rf"{re.escape(socket.gethostname())}-(\d+)-{OURS}\w+-weights")
    for folder in parent.glob("*-weights"):
        if (found := pattern.fullmatch(folder.name)) and not psutil.pid_exists(int(found[1])):
            shutil.rmtree(folder, ignore_errors=True)


# Bring a server to an edition of the weights, from whatever it holds now.


_AS_STARTED = (None, "default")
_SHARED = "It must see the run folder under the same path as covey does"


class WeightSync:
    def __init__(self, needs: BackendSpec, publisher: Publisher) -> None:
        self._needs = needs
        self._publisher = publisher

    async def deliver(self, edition: Edition, server: Server) -> None:
        """It asks rather than remembers, since a server may have been restarted at any time."""
        await server.introduce()
        missing = []
        if not server.checked:
            if server.label is not None:
                await server.post("/resume")  # A run that was killed may have left it paused.
            missing = await flags.missing(server, self._needs)
        if why := self._why_whole(edition, server):
            self._spare_teachers(server)
            if server.label is None:
                missing.append(f"{flags.DEVELOPMENT_MODE}=1: covey must replace its weights, {why}")
            if not missing:
                folder = edition.whole or await asyncio.to_thread(self._publisher.start)
                await _reload(server, folder)
        if edition.adapter and edition.name not in server.adapters:
            missing += await self._load_adapter(server, edition)
        if missing:
            listed = "".join(f"  {line}\n" for line in missing)
            command = flags.in_all(self._needs, adapter=self._publisher.as_adapter, whole=bool(why))
            raise InputError(
                f"sampler: {server.name} was started without:\n{listed}"
                f"For this run, start it as in:\n  {command}"
            )
        server.checked = True
        await self.tidy(server, keep=edition.name if edition.adapter else None)

    async def tidy(self, server: Server, keep: str | None = None) -> None:
        """Unload this run's other adapters."""
        for name in server.adapters:
            if name.startswith(self._publisher.prefix) and name != keep:
                with suppress(Fault, Refusal):
                    await server.post("/v1/unload_lora_adapter", {"lora_name": name})
        server.adapters = [keep] if keep else []

    def _why_whole(self, edition: Edition, server: Server) -> str | None:
        if edition.whole:
            return "since they do not travel as an adapter"
        if server.label not in _AS_STARTED:
            return "since they have been replaced before"
        if self._publisher.changes_start:
            return "since the starting model is not one that it can load by name"
        if not self._publisher.is_start(server.root):
            return f"since it serves {server.root} and not {self._needs.source.name}"
        return None

    def _spare_teachers(self, server: Server) -> None:
        teachers = self._needs.settings.teachers
        if any(address(url) == server.address for own in teachers for url in own.urls):
            raise InputError(
                f"sampler.urls: {server.name} is a teacher too, and sampling would replace its "
                "weights. Give the teacher a server of its own."
            )

    async def _load_adapter(self, server: Server, edition: Edition) -> list[str]:
        """The flag that it lacks, if that is why it fails."""
        body = {"lora_name": edition.name, "lora_path": str(edition.adapter)}
        try:
            await server.post("/v1/load_lora_adapter", body)
        except (Fault, Refusal) as error:
            rank = self._needs.settings.lora.rank
            if "already been loaded" in str(error):  # Two addresses can lead to one server.
                return []
            if "--enable-lora" in str(error):
                return ["--enable-lora: weights travel as an adapter"]
            if "max_lora_rank" in str(error):
                return [f"{flags.rank_flag(rank)}: lora.rank is {rank}"]
            if str(error).endswith("404, Not Found"):
                return [f"{flags.LORA_UPDATING}=1: weights travel as an adapter"]
            if not await _is_lasting(error, server):
                raise
            raise InputError(
                f"sampler: {server.name} cannot load the adapter: {error}. {_SHARED}. If vLLM "
                'cannot adapt these layers, set sampler.sync = "merged".'
            ) from None
        return []


async def _reload(server: Server, folder: Path) -> None:
    if server.label == folder.name:
        return
    server.reloads += 1
    # Until the end it has a label that nobody expects, in case this breaks off.
    await server.post("/update_weight_version", {"new_version": f"{OURS}unfinished"})
    await server.post("/pause?mode=wait")
    call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    try:
        await server.post("/collective_rpc", call)
    except (Fault, Refusal) as error:
        if not await _is_lasting(error, server):
            raise
        await server.post("/resume")
        raise InputError(
            f"sampler: {server.name} cannot load the weights: {error}. {_SHARED}, and have been "
            "started with a model of the same shape."
        ) from None
    await server.post("/resume")
    await server.post("/update_weight_version", {"new_version": folder.name})
    server.label = folder.name


async def _is_lasting(error: Fault | Refusal, server: Server) -> bool:
    """vLLM reports a file that it cannot use in the same way as the death of its engine."""
    return isinstance(error, Refusal) or (error.status in (404, 500) and await server.healthy())
