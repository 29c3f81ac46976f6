"""A data file's text, and its lines."""

from collections.abc import Iterator
from typing import NamedTuple

from covey.data.row import MAX_CHARACTERS, too_large

# Joined files leave a byte-order mark in the middle, and DOS tools end a file with Ctrl-Z.
PADDING = " \t\n\f\v\xa0\u200b\ufeff\x1a\x00"


class Text(NamedTuple):
    """The decoded content of a file, and the file's name for messages."""

    content: str
    name: str

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def lines(self) -> Iterator[str]:
        """Each line with its newline. `str.splitlines` would also split at U+2028 and the like."""
        content, start, number = self.content, 0, 1
        while start < len(content):
            end = content.find("\n", start) + 1 or len(content)
            if end - start > MAX_CHARACTERS:
                raise too_large(self.place(number))
            yield content[start:end]
            start, number = end, number + 1
