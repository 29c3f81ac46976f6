"""Ways to say no. Any other `InputError` is a 400, which the SDK raises at once."""

from covey.errors import InputError

_LONGEST_MESSAGE = 1000


class Missing(InputError):
    status = 404


class Gone(InputError):
    """The SDK asks for such a sample anew, and stops the heartbeat of such a session."""

    status = 410


class TooLarge(InputError):
    status = 413


class Busy(InputError):
    """The SDK waits, and sends the request again."""

    status = 429


def shortened(message: str) -> str:
    """An error message that may quote the client, cut in the middle and fit to be encoded."""
    if len(message) > _LONGEST_MESSAGE:
        half = _LONGEST_MESSAGE // 2
        message = f"{message[:half]}…{message[-half:]}"
    return message.encode(errors="replace").decode()
