"""Fetch a training client's adapter from the service."""

import json
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from torch import Tensor

from covey.backends.tinker.connection import Connection
from covey.errors import RunError
from covey.models import checkpoint

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PAUSES = (0, 1, 2, 4, 8, 16)
_EXPORT_SECONDS = 3600


def fetch_adapter(connection: Connection, client: Any, base_model: str, folder: Path) -> None:
    """As PEFT loads it."""
    exporting = client.save_weights_external(f"covey-{secrets.token_hex(8)}", _EXPORT_SECONDS)
    path = connection.wait("export the adapter", exporting).path
    urls = connection.wait(
        "link to the adapter", connection.rest.get_external_weights_urls(path)
    ).urls
    if not {CONFIG, TENSORS} <= urls.keys():
        raise RunError(f"Tinker exported {path} as {sorted(urls)}, which is no PEFT adapter.")
    for name in (CONFIG, TENSORS):
        _download(urls[name], folder / name)
    config = json.loads((folder / CONFIG).read_bytes()) | {"base_model_name_or_path": base_model}
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    with suppress(RunError):  # It expires anyway.
        connection.wait(
            "delete an export", connection.rest.delete_checkpoint_from_tinker_path(path)
        )


def as_checkpoint(folder: Path) -> dict[str, Tensor]:
    """A PEFT adapter as the built-in engine holds it, where the scale alpha / rank is 1."""
    config = json.loads((folder / CONFIG).read_bytes())
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    return {
        f"{name.removeprefix('base_model.model.').removesuffix('.weight')}.default.weight": (
            tensor.float() * (scale if ".lora_B." in name else 1)
        )
        for name, tensor in checkpoint.read(folder / TENSORS).items()
    }


def _download(url: str, file: Path) -> None:
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            with httpx.stream("GET", url, timeout=60, follow_redirects=True) as response:
                response.raise_for_status()
                with file.open("wb") as written:
                    written.writelines(response.iter_bytes())
            return
        except httpx.HTTPError as error:
            # Its own message has the link, which is as good as a key to the file.
            status = isinstance(error, httpx.HTTPStatusError) and error.response.status_code
            cause = f"status {status}" if status else type(error).__name__
    raise RunError(
        f"Cannot download {file.name} from Tinker ({cause}). Run the same command again."
    )
