"""Back ends: where sampling and learning run.

`start` returns the sampler and learner that the settings name, and `spec.py` declares the
capabilities of each. Back ends are imported late, because their libraries are optional, and because
a worker process must import this package without waiting for torch.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey.backends.spec import Backend, BackendSpec
    from covey.contracts import Sampler


def start(spec: BackendSpec, resources: ExitStack) -> Backend:
    """Start the sampler and the learner. Closing `resources` stops every process started here."""
    from covey.backends.distributed import planning
    from covey.backends.spec import capabilities, no_images

    sampler, learner = spec.settings.sampler, spec.settings.learner
    for section in (sampler, learner):
        if spec.images and not capabilities(section).images:
            raise no_images(section.backend)
    if "tinker" in (sampler.backend, learner.backend):
        from covey.backends import tinker

        return tinker.start(spec, resources)
    planning.check_layout(spec, planning.count_ranks(spec.settings))
    if sampler.backend == "vllm":
        from covey.backends import vllm

        return vllm.start(spec, resources, lambda: _start_engines(spec, resources))
    return _start_engines(spec, resources)


def _start_engines(spec: BackendSpec, resources: ExitStack) -> Backend:
    """Start covey's own engine: under Ray, on ranks, or in this process."""
    from covey.backends import distributed, local, ray
    from covey.backends.distributed import torchrun

    sampler, learner = spec.settings.sampler, spec.settings.learner
    if "ray" in (sampler.backend, learner.backend):
        return ray.start(spec, resources)
    if learner.workers > 1 or torchrun.has_ranks():
        return distributed.start(spec, resources)
    return local.start(spec)


def start_sampler(spec: BackendSpec, resources: ExitStack) -> Sampler:
    """Start only the sampler, of a back end whose capabilities include `standalone_sampler`."""
    from covey.backends.vllm.sampler import VllmSampler

    return VllmSampler(spec, resources)
