"""Save and load groups of episodes exactly, for mid-step checkpoints and for `covey phase`.

The format is safetensors, so reading a file never runs code. The tensor `json` holds the episodes
as text, which points into one flat tensor for each dtype. `schema.py` fixes the stored names.
An image is the name of its file in the run's `ImageStore`.
"""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from covey.images import BadImage, Image
from covey.run import schema
from covey.run.image_store import ImageStore
from covey.runtime import files
from covey.types import Episode

Episodes = list[list[Episode]]
"""The episodes of each group."""

_SCHEMAS = (schema.EPISODE, schema.TOP_K, schema.TURN, schema.REPLY_PARTS, schema.IMAGE_SPAN)
_BY_TAG = {each.tag: each for each in _SCHEMAS}
_BY_KIND = {each.kind: each for each in _SCHEMAS}
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, bytes)}


class DamagedFile(ValueError):
    """An episode file or one of its images is not as it was written. The argument is its path."""


def write(
    path: Path,
    episodes: Sequence[Sequence[Episode]],
    images: ImageStore,
    about: Mapping[str, Any] | None = None,
    fallback: Callable[[Any], str] = repr,
) -> None:
    """Write the groups' episodes, with any JSON metadata in `about`.

    `fallback` gives the text to store for a value in `env_info` that is not plain data.
    """
    encoder = _Encoder(images, fallback)
    groups = encoder.encode([list(group) for group in episodes])
    text = json.dumps({"about": about or {}, "groups": groups})
    tensors = {dtype: torch.cat(parts) for dtype, parts in encoder.parts.items()}
    tensors["json"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    images.sync()
    files.write_file(path, save(tensors | {"crc32": torch.tensor([_checksum(tensors)])}))


def read(path: Path, images: ImageStore) -> tuple[Episodes, dict[str, Any]]:
    """The episodes in a file, and the metadata that was written with them."""

    @cache
    def stored_image(name: str, width: int, height: int) -> Image:
        try:
            (image := images.get(name, (width, height))).read()
        except BadImage:
            raise DamagedFile(images.path / name) from None
        return image

    try:
        tensors = load(path.read_bytes())
        if tensors.pop("crc32").item() != _checksum(tensors):
            raise DamagedFile(path)
        content = json.loads(tensors["json"].numpy().tobytes())
        return _decode(content["groups"], tensors, stored_image), content["about"]
    except (SafetensorError, KeyError) as error:
        raise DamagedFile(path) from error


class _Encoder:
    """Encodes values as JSON, in which each object has one key that names the value's type."""

    def __init__(self, images: ImageStore, fallback: Callable[[Any], str]) -> None:
        self.parts: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._sizes: defaultdict[str, int] = defaultdict(int)
        self._images = images
        self._fallback = fallback

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list):
            return [item if type(item) is int else self.encode(item) for item in value]
        if isinstance(value, Tensor):
            return {"tensor": self._add_tensor(value)}
        if isinstance(value, Mapping):
            return {"dict": self.encode([list(item) for item in value.items()])}
        if kind is Image:
            return {"image": [self._images.add(value).name, *value.size]}
        if kind in _BY_KIND:
            stored = _BY_KIND[kind].dump(value)
            return {_BY_KIND[kind].tag: {key: self.encode(item) for key, item in stored.items()}}
        if kind in _COLLECTIONS.values():
            return {kind.__name__: self.encode(list(value))}
        return self.encode(value.tolist()) if hasattr(value, "tolist") else self._fallback(value)

    def _add_tensor(self, tensor: Tensor) -> list[Any]:
        """Append a tensor to its dtype's flat tensor, and return its dtype, offset and shape."""
        dtype = str(tensor.dtype).removeprefix("torch.")
        start = self._sizes[dtype]
        self.parts[dtype].append(tensor.detach().cpu().flatten())
        self._sizes[dtype] += tensor.numel()
        return [dtype, start, list(tensor.shape)]


def _decode(value: Any, tensors: Mapping[str, Tensor], image: Callable[..., Image]) -> Any:
    if isinstance(value, list):
        return [item if type(item) is int else _decode(item, tensors, image) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind == "tensor":
        dtype, start, shape = content
        return tensors[dtype][start : start + math.prod(shape)].reshape(shape).clone()
    if kind == "image":
        return image(*content)
    if kind in _BY_TAG:
        fields = {key: _decode(item, tensors, image) for key, item in content.items()}
        return _BY_TAG[kind].load(fields)
    return (dict if kind == "dict" else _COLLECTIONS[kind])(_decode(content, tensors, image))


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].view(torch.uint8).numpy().data, checksum)
    return checksum
