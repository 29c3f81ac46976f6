"""Decode a user's text file, whichever encoding their editor or spreadsheet saved it in."""

import logging
import re

import chardet

from covey.errors import InputError

_UNICODE = (
    "utf-8",
    "utf-8-sig",
    *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")),
)
_CODE_PAGES = (
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))),
    "ascii",
    "big5hkscs",
    "euc-jp",
    "gb18030",
    "mac-roman",
)
"""The encodings that editors and spreadsheets save. chardet also knows DOS and mainframe pages,
which win on short Windows files, and escape codes such as UTF-7, which would rewrite ASCII."""


def decode_text(content: bytes, name: str) -> str:
    """The text of a file, with every line end as a newline. `name` is for messages."""
    # By default chardet examines only 200,000 bytes. It names no encoding for data with many
    # control characters, which a short file that ends in Ctrl-Z has too.
    found = chardet.detect(
        content,
        max_bytes=len(content) + 1,
        include_encodings=_UNICODE + _CODE_PAGES,
        no_match_encoding=None,
        compat_names=False,
    )
    encoding = found["encoding"] or "utf-8"
    try:
        text = content.decode(encoding)
        if encoding not in _UNICODE:
            _refuse_damaged_utf8(content)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line}: the file is binary, or damaged {error.encoding.upper()} "
            f"({error.reason}). Mend it, and save it as UTF-8."
        ) from None
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if encoding not in _UNICODE and not text.isascii():
        _warn_of_code_page(text, name, encoding)
    return text


def _refuse_damaged_utf8(content: bytes) -> None:
    """Raise if the file is mostly UTF-8. Read as a code page, all of it would be garbled."""
    ascii_size = len(content.decode("ascii", "ignore"))
    in_utf8 = len(content.decode("utf-8", "ignore").encode()) - ascii_size
    if in_utf8 >= (len(content) - ascii_size) / 2:
        content.decode("utf-8")


def _warn_of_code_page(text: str, name: str, encoding: str) -> None:
    """A code page is a statistical guess, so show the user a passage that depends on the guess."""
    start = next(re.finditer(r"[^\x00-\x7f]", text)).start()
    logging.getLogger("covey").warning(
        "%s is not valid UTF-8, and was read as %s, so line %d has %r. If that is garbled, the "
        "file has another encoding or mixes two: save all of it as UTF-8.",
        name,
        encoding,
        text.count("\n", 0, start) + 1,
        text[max(0, start - 15) : start + 30],
    )
