"""Derive random seeds from a place in a run, so that no draw depends on the draws before it."""

from hashlib import blake2b


def derive(*path: int | str) -> int:
    """Hash a place in a run, such as (seed, step, round, group, member, turn), to a 63-bit seed."""
    digest = blake2b("/".join(map(str, path)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
