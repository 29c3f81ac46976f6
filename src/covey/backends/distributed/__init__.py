"""Data-parallel learners. One process, the driver, runs the loop; workers answer its calls.

On the driver's side, a `Worker` stands for each process, a `WorkerGroup` asks several at once, and
`RemoteLearner` and `RemoteSampler` meet the contracts. In each worker, a `Host` holds the engine.
Ray uses all of these, with actors as its workers.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey.backends.spec import Backend, BackendSpec


def start(needs: BackendSpec, resources: ExitStack) -> Backend:
    """Start `learner.workers` ranks on this machine, or take those that `torchrun` has started."""
    # Imported late: a worker must be watching its driver before it spends seconds on torch.
    from covey.backends.distributed import assembly, torchrun, workers

    assembly.check(needs)
    others = torchrun.take_ranks(resources)
    if others:
        own = workers.spawn_ranks(1, resources, torchrun.address())
    else:
        own = workers.spawn_ranks(needs.settings.learner.workers, resources)
    return assembly.assemble(needs, [*own, *others], resources)
