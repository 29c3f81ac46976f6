"""Tell this machine's own addresses from those of other hosts."""


def is_loopback(address: str) -> bool:
    """Whether an address is loopback as written. Many nodes resolve their own name to loopback."""
    return address in ("localhost", "::1") or address.startswith("127.")
