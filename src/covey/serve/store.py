"""Saved weights: a folder for each `tinker://CLIENT/KIND/NAME`, whole or absent."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from covey.contracts import OPTIMIZER_FILE
from covey.errors import InputError
from covey.models import checkpoint
from covey.runtime import files
from covey.serve.adapter import Adapter, Shape
from covey.serve.refusals import Missing

KINDS = {"weights": "training", "sampler_weights": "sampler", "external_weights": "external"}
_CLIENT = r"[0-9a-f]{1,64}:train:\d{1,19}"
_NAME = r"\w[\w.=+@-]{0,127}"
_PATH = re.compile(rf"tinker://({_CLIENT})/({'|'.join(KINDS)})/({_NAME})", re.ASCII)
_RECORD = "checkpoint.json"


@dataclass(frozen=True)
class Record:
    path: str
    base_model: str
    fingerprint: str
    shape: Shape
    time: float
    expires: float | None
    user_metadata: Mapping[str, str] | None


class Store:
    def __init__(self, root: Path) -> None:
        self._root = root
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"out: cannot make the folder {root}: {error.strerror}.") from None
        for folder in root.glob("*-train-*/*weights"):
            files.recover(folder)

    def new_path(self, model_id: str, kind: str, name: str | None, *, overwrite: bool) -> str:
        if not re.fullmatch(_NAME, name or "", re.ASCII):
            raise InputError(
                f"{(name or '')[:200]!r} cannot name a checkpoint. Use up to 128 letters, digits "
                "and _.=+@-, starting with a letter or a digit."
            )
        path = f"tinker://{model_id}/{kind}/{name}"
        taken = _read(self.folder(path) / _RECORD)
        if taken and not _has_expired(taken) and not overwrite:
            raise InputError(f"{path} is there already. Choose another name.")
        return path

    def folder(self, path: str) -> Path:
        """The pattern admits no separator and no leading dot, so this is always under the root."""
        if not (parts := _PATH.fullmatch(path)):
            raise Missing(f"{path[:200]!r} is not the path of a checkpoint on this server.")
        return self._root / parts[1].replace(":", "-") / parts[2] / parts[3]

    def save(self, record: Record, adapter: Adapter, moments: Mapping[str, Tensor] | None) -> None:
        def write(folder: Path) -> None:
            adapter.write(folder, record.base_model)
            if moments is not None:
                checkpoint.write(moments, folder / OPTIMIZER_FILE)
            (folder / _RECORD).write_text(json.dumps(asdict(record)))

        for old in self._records("*"):
            if _has_expired(old):
                self.delete(old.path)
        files.write_folder(self.folder(record.path), write)

    def record(self, path: str) -> Record:
        record = _read(self.folder(path) / _RECORD)
        if record is None or _has_expired(record):
            raise Missing(f"There is no checkpoint {path}. Is the server's `out` the same?")
        return record

    def records(self, model_id: str | None = None) -> list[Record]:
        """Newest first."""
        client = self.folder(f"tinker://{model_id}/weights/x").parts[-3] if model_id else "*"
        live = (record for record in self._records(client) if not _has_expired(record))
        return sorted(live, key=lambda record: -record.time)

    def adapter(self, record: Record) -> Adapter:
        if self.record(record.path).time != record.time:
            raise Missing(f"{record.path} has been overwritten. Make a new client from it.")
        return Adapter.read(self.folder(record.path), record.shape)

    def moments(self, path: str) -> dict[str, Tensor]:
        if not (file := self.folder(path) / OPTIMIZER_FILE).exists():
            raise InputError(f"{path} has no optimizer state: only `save_state` keeps that.")
        return checkpoint.read(file)

    def update(self, record: Record) -> None:
        """Keep this record in place of the one with its path."""
        files.write_file(self.folder(record.path) / _RECORD, json.dumps(asdict(record)).encode())

    def delete(self, path: str) -> None:
        """Twice is no error, since the first answer may have been lost."""
        with suppress(FileNotFoundError):
            files.discard_folder(self.folder(path))

    def _records(self, client: str) -> list[Record]:
        return list(filter(None, map(_read, self._root.glob(f"{client}/*/[!.]*/{_RECORD}"))))


def expiry(ttl_seconds: int | None) -> float | None:
    if ttl_seconds is not None and not 0 < ttl_seconds < 2**32:
        raise InputError(f"ttl_seconds is {ttl_seconds}, and must be from 1 to {2**32 - 1}.")
    return ttl_seconds and time.time() + ttl_seconds


def _read(file: Path) -> Record | None:
    try:
        fields: dict[str, Any] = json.loads(file.read_bytes())
        fields["shape"] = Shape(**fields["shape"])
        return Record(**fields)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _has_expired(record: Record) -> bool:
    return record.expires is not None and record.expires < time.time()
