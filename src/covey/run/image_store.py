"""A folder that holds each image once, named by its digest, for logs and episode files to refer to.

An image is stored as the file that it came in, byte for byte. Several processes may add at once.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from covey.images import BadImage, Image
from covey.runtime import files

_NAME = re.compile(r"([0-9a-f]{64})\.[a-z]{3,4}\b")


class ImageStore:
    """The images of one run, or of one file of completions. The first one creates the folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._names: dict[str, str] = {}
        """By digest, the files that this process has written or has found intact."""
        self._unsynced: set[Path] = set()

    def add(self, image: Image) -> Path:
        """Store an image unless it is stored already, and return its file. See `sync`."""
        if image.digest not in self._names:
            content = image.read()
            file = self.path / f"{image.digest}.{_suffix(content)}"
            if not file.exists() or file.read_bytes() != content:  # A power cut can empty it.
                self.path.mkdir(parents=True, exist_ok=True)
                files.replace_unsynced(file, content)
            self._names[image.digest] = file.name
            self._unsynced |= {file, self.path}
        return self.path / self._names[image.digest]

    def link(self, log: Path, image: Image) -> str:
        """Store an image, and return its path from the folder of `log`, as a data file gives it."""
        return Path(os.path.relpath(self.add(image), log.parent)).as_posix()

    def sync(self) -> None:
        """Wait until the images that were added are on the disk."""
        while self._unsynced:
            with suppress(FileNotFoundError):
                files.sync(self._unsynced.pop())

    def get(self, link: str, size: tuple[int, int] = (0, 0)) -> Image:
        """The image with this file name, or this path from a log. It is checked when it is read.

        Only the name counts, so that no log can make a reader open a file outside the store.
        """
        if not (name := _NAME.fullmatch(link.rpartition("/")[2])):
            raise BadImage(f"{link[:100]!r} is not an image of {self.path}.")
        return Image(name[1], size, (self.path / name[0]).absolute())

    def prune(self, logs: Iterable[Path]) -> None:
        """Delete the images that none of these logs refers to."""
        if not self.path.exists():
            return
        texts = (log.read_text(errors="replace") for log in logs)
        needed = {digest for text in texts for digest in _NAME.findall(text)}
        for file in self.path.iterdir():
            if (name := _NAME.fullmatch(file.name)) and name[1] not in needed:
                self._names.pop(name[1], None)
                file.unlink()


def _suffix(content: bytes) -> str:
    """The suffix of a file's format, by which viewers know it."""
    from covey.image_decoding import format_of

    return format_of(content).lower().replace("jpeg", "jpg")
