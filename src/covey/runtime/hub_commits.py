"""Resolve a revision on the Hugging Face hub to a commit, and keep a run on its commits."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Literal

from covey.errors import InputError

Kind = Literal["model", "dataset"]

PATIENCE = 5
"""Seconds for the hub to answer at all. Left alone, its client retries for minutes."""

_job: ContextVar[tuple[Mapping[str, str], dict[str, str]]] = ContextVar("commits")


@contextmanager
def pinned(stored: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Make `resolve` return the `stored` commits, and ask the hub only once for any other.

    Yields the table of the commits used inside, by keys such as `model:owner/name@main`.
    """
    used: dict[str, str] = {}
    token = _job.set((stored, used))
    try:
        yield used
    finally:
        _job.reset(token)


def resolve(kind: Kind, name: str, revision: str | None, *, offline: bool = False) -> str | None:
    """The commit that this job uses for a revision. None if neither hub nor cache knows it."""
    stored, used = _job.get(({}, {}))
    key = f"{kind}:{name}@{revision or 'main'}"
    commit = used.get(key) or stored.get(key) or current(kind, name, revision, offline=offline)
    if commit:
        used[key] = commit
    return commit


def current(kind: Kind, name: str, revision: str | None, *, offline: bool = False) -> str | None:
    """The commit that a revision names now or, if the hub does not answer, in the local cache."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RevisionNotFoundError, RevisionResolutionError

    hub = HfApi()
    if not offline:
        try:
            # `resolve_revision` notes the commit in the cache for offline use, but has no timeout.
            hub.repo_info(name, repo_type=kind, revision=revision, timeout=PATIENCE)
            return hub.resolve_revision(name, repo_type=kind, revision=revision).resolved
        except RevisionNotFoundError:
            raise InputError(
                f"{name} has no revision {revision!r} on the hub. Name a branch, a tag or a commit."
            ) from None
        except Exception:  # Loading says what is wrong, if the cache cannot serve either.
            pass
    with suppress(RevisionResolutionError, ValueError):
        cached = hub.resolve_revision(
            name, repo_type=kind, revision=revision, local_files_only=True
        )
        return cached.resolved
    return None
