"""Write each version of the weights where the servers can read it."""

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

from covey import commits
from covey.backends.vllm import flags
from covey.backends.vllm.server import OURS
from covey.config.settings import LoraSettings, Settings
from covey.engine import hardware, hub, tensor_files
from covey.engine.loading import CPU, load_model, load_saved
from covey.engine.source import ModelSource
from covey.engine.trained import whole_model
from covey.types import Weights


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
        return commits.current("model", self._source.name, None) in (commit, None)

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
    tensor_files.write(named, folder / "adapter_model.safetensors")
    targets = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in tensors})
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha or lora.rank, target_modules=targets)
    config.save_pretrained(folder)


def _remove_orphans(parent: Path) -> None:
    """What killed processes of this machine left behind."""
    pattern = re.compile(rf"{re.escape(socket.gethostname())}-(\d+)-{OURS}\w+-weights")
    for folder in parent.glob("*-weights"):
        if (found := pattern.fullmatch(folder.name)) and not psutil.pid_exists(int(found[1])):
            shutil.rmtree(folder, ignore_errors=True)
