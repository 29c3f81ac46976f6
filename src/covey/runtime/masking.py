"""Take credentials out of messages, such as an exception's text that quotes a key."""

import re
from collections.abc import Iterable

MARK = "NOT-STORED"

_AFTER_SCHEME = re.compile(r"://\S+")
_USER = re.compile(r"(?<=://)(?:[^/?#]+|[^/?#:@\[]*:(?!\d+[/?#])[^@]+)@")
"""A password may hold a `/`, but digits before one are a port."""
_QUERY = re.compile(
    r"""([?&;#][\w.-]*(?:key|token|secret|pass|pwd|sig|auth|credential)[\w.-]*=)[^&#"']+""", re.I
)

_known: set[str] = set()


def remember(secrets: Iterable[str]) -> None:
    """Mask these texts in this process's messages from now on."""
    _known.update(secrets)


def masked(message: str, secrets: Iterable[str] = ()) -> str:
    """The message with `MARK` in place of these secrets, the remembered ones, and any in URLs."""
    for secret in sorted({*secrets, *_known}, key=len, reverse=True):
        message = message.replace(secret, MARK)
    return without_url_credentials(message)


def without_url_credentials(text: str) -> str:
    """The text with `MARK` in place of each URL's user, password and secret query values."""
    return _AFTER_SCHEME.sub(
        lambda url: _QUERY.sub(rf"\g<1>{MARK}", _USER.sub(f"{MARK}@", url[0])), text
    )
