"""Learner ranks and sampler replicas as Ray actors. The driver keeps all the rest."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from covey.errors import InputError, missing_extra

if TYPE_CHECKING:
    from covey.backends.spec import Backend, BackendSpec


def start(needs: BackendSpec, resources: ExitStack) -> Backend:
    """The ranks are actors even if only `sampler.backend` is Ray, so that Ray deals every GPU."""
    # Imported late: `head` must begin without torch, and nothing may import Ray before it is safe.
    from covey.backends.distributed import assembly, snapshots, torchrun
    from covey.backends.ray import cluster

    settings = needs.settings
    if find_spec("ray") is None:
        raise missing_extra('backend = "ray"', "ray")
    if torchrun.has_ranks():
        raise InputError('backend: "ray" starts its own workers. Run covey without torchrun.')
    assembly.check(needs)
    count = settings.sampler.workers if settings.sampler.backend == "ray" else 0
    own = resources.enter_context(
        cluster.connected(settings.learner.address, settings.learner.workers + count)
    )
    from covey.backends.ray import actors

    ranks, replicas = actors.place(settings, count, resources, can_grow=not own)
    snapshot = actors.Relay(ranks[0], settings) if replicas else snapshots.fetched
    backend = assembly.assemble(needs, ranks, resources, replicas, snapshot)
    lines = {"ray": "started on this machine" if own else "joined", **backend.summary}
    return replace(backend, summary=lines)
