"""Download an image that a row names by its URL, which only `data.fetch_images` allows."""

import time
from functools import cache

import httpx
import tenacity

from covey.errors import BadImage
from covey.images import MAX_BYTES
from covey.runtime.credentials import masked

_SECONDS = 30
"""The longest that one attempt may take."""


def download_image(url: str) -> bytes:
    """The bytes at a URL. A failure that may pass is tried twice more."""
    try:
        return _download(url)
    except httpx.HTTPStatusError as error:
        cause = f"the server answered {error.response.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL, BadImage) as error:
        cause = str(error).rstrip(".") or type(error).__name__
    raise BadImage(masked(f"cannot download the image {url[:200]!r}: {cause}."))


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code == 429
    return isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError)


@tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_exponential(0.5),
    reraise=True,
)
def _download(url: str) -> bytes:
    data, deadline = bytearray(), time.monotonic() + _SECONDS
    with _client().stream("GET", url) as response:
        for piece in response.raise_for_status().iter_bytes():
            data += piece
            if len(data) > MAX_BYTES:
                raise BadImage(f"it has more than {MAX_BYTES:,} bytes")
            if time.monotonic() > deadline:
                raise BadImage(f"it takes more than {_SECONDS} s")
    return bytes(data)


@cache
def _client() -> httpx.Client:
    return httpx.Client(timeout=_SECONDS, follow_redirects=True)
