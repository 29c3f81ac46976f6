"""The content of numbers, texts, paths and arrays, as text that any process gives alike."""

import json
import math
import os
import re
import sys
import tempfile
import time
from datetime import date, datetime, timedelta
from functools import lru_cache
from hashlib import scrypt, sha256
from numbers import Number
from pathlib import Path, PurePath
from string import Template
from typing import Any

from covey.masking import without_url_credentials
from covey.run.credentials import is_credential

_ARRAY_ITEMS = 2**22
_CONTAINER_ITEMS = 2**20
_RECENT_SECONDS = 30 * 24 * 3600
_SHORTEST_VARIABLE = 8
_RANDOM_NAME = re.compile(r"(?<=/)tmp[a-z0-9_]{8}(?![^/.])")
"""A name that `tempfile` makes up."""


def digest(content: str | bytes) -> str:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return sha256(data).hexdigest()[:16]


@lru_cache(maxsize=1024)
def slow_digest(fast_digest: str) -> str:
    """The digest to store. It may cover a weak password, so each guess has to be costly."""
    return scrypt(fast_digest.encode(), salt=b"covey", n=2**13, r=8, p=1, dklen=8).hex()


def is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes | Number | PurePath | date | None)


def content(value: Any) -> str | None:
    """None for a value that is made of other values, or has no content that lasts."""
    if isinstance(value, str | PurePath):
        return _text(str(value))
    if isinstance(value, bytes | bytearray):
        return digest(bytes(value))
    if isinstance(value, float) and abs(value - time.time()) < _RECENT_SECONDS:
        return "a time"
    if isinstance(value, datetime) and value.microsecond:
        return "a time"
    if isinstance(value, int):
        return f"{value:x}" if value.bit_length() > 64 else repr(value)
    if isinstance(value, Number | range | slice | date | timedelta | None):
        return str(value)
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if isinstance(value, Template):
        return repr(value.template)
    return _array(value)


def large_content(container: Any) -> str | None:
    """A quick digest of a container of JSON data, or None. A huge container is sampled."""
    try:
        if isinstance(container, set | frozenset):
            items = sorted(container)
        else:
            items = list(sorted(container.items()) if isinstance(container, dict) else container)
        sample = json.dumps(items[:: len(items) // _CONTAINER_ITEMS + 1], sort_keys=True)
    except (TypeError, ValueError, RecursionError):
        return None
    return f"{len(items)} {digest(sample)}"


def is_environment_credential(value: Any) -> bool:
    """Whether a text is a credential from the environment. A short one may match by chance."""
    # `PWD` holds a path.
    if not isinstance(value, str) or len(value) < _SHORTEST_VARIABLE or value.startswith(os.sep):
        return False
    return any(text == value and is_credential(name) for name, text in os.environ.items())


def _text(text: str) -> str:
    """A path in the working directory counts as relative, so that a project can move."""
    if text.startswith(os.sep):
        if (path := PurePath(text)).is_relative_to(Path.cwd()):
            return f"the path {path.relative_to(Path.cwd())}"
        if path.is_relative_to(tempfile.gettempdir()):
            text = _RANDOM_NAME.sub("*", text)
    return repr(without_url_credentials(text))


def _array(value: Any) -> str | None:
    """A huge array counts by its shape and an evenly spaced sample."""
    numpy, torch, pandas = map(sys.modules.get, ("numpy", "torch", "pandas"))
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        return digest(value.iloc[:: len(value) // 50_000 + 1].to_csv()) + str(value.shape)
    is_tensor = torch and isinstance(value, torch.Tensor)
    if not (is_tensor or (numpy and isinstance(value, numpy.ndarray | numpy.generic))):
        return None
    if is_tensor and (value.is_meta or value.is_sparse):
        return None
    sample = value.reshape(-1)[:: math.prod(value.shape) // _ARRAY_ITEMS + 1]
    if is_tensor:
        sample = sample.detach().cpu().double().numpy()
    if sample.dtype.hasobject:
        data = repr([content(item) for item in sample]).encode()
    else:
        data = sample.tobytes()
    return f"{tuple(value.shape)} {digest(data)}"
