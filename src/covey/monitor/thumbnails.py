"""Thumbnails of a run's images, as data URLs that the report embeds."""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from covey.errors import InputError
from covey.images import Image
from covey.run.image_store import ImageStore

_SIDE = 160
_MAX_COUNT, _MAX_CHARACTERS = 32, 150_000
"""Of one step's thumbnails."""


def thumbnails(links: Iterable[str], store: ImageStore) -> dict[str, str]:
    """A thumbnail for each of a step's first images, by its path in the log.

    An image is left out if it is missing or damaged, or if Pillow is not installed.
    """
    found: dict[str, str] = {}
    for link in dict.fromkeys(links):
        if len(found) == _MAX_COUNT or sum(map(len, found.values())) > _MAX_CHARACTERS:
            break
        with suppress(InputError):
            found[link] = _data_url(store.get(link))
    return found


@lru_cache(maxsize=512)  # A run rewrites its report again and again.
def _data_url(image: Image) -> str:
    picture = image.open(within=_SIDE)  # First, since it reports that Pillow is missing.
    from covey.image_decoding import jpeg_url

    return jpeg_url(picture, quality=80)
