"""Read an image that lies in a zip file, which `datasets` names as `zip://cat.png::photos.zip`."""

import re
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from covey.errors import BadImage
from covey.images import check_bytes, located
from covey.runtime.credentials import masked

_IN_ZIP = re.compile(r"zip://(?P<member>.+?)::(file://)?(?P<archive>.+)")
_REMOTE = re.compile(r"(?!file:)\w{2,}://")


class Archives:
    """The zip files of one source. They stay open, since opening one reads its whole index."""

    def __init__(self) -> None:
        self._open = lru_cache(maxsize=16)(ZipFile)
        self._lock = threading.Lock()

    def unpacked(self, value: Any, folder: Path | None) -> Any:
        """The bytes of the file that `value` names in a zip file. Any other value as it is."""
        if not isinstance(value, str):
            return value
        found = _IN_ZIP.fullmatch(value)
        if _REMOTE.match(found["archive"] if found else value):
            raise BadImage(
                f"the image {masked(value)[:200]!r} is not on this machine. Download it, as "
                "`datasets` does without `streaming`."
            )
        if not found:
            return value
        name = f"the image {value[:300]!r}"
        try:
            with self._lock:
                archive = self._open(located(found["archive"], folder))
                check_bytes(archive.getinfo(found["member"]).file_size, name)
                return archive.read(found["member"])
        except BadImage:
            raise
        except Exception as error:  # Each kind of compression raises errors of its own.
            raise BadImage(f"cannot read {name}: {error}.") from None
