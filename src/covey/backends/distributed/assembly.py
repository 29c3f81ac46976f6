"""Build a `Backend` from workers, whether covey, `torchrun` or Ray has started them."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cloudpickle

from covey.backends import local
from covey.backends.distributed import strategies
from covey.backends.distributed.host import Role
from covey.backends.distributed.learner import RankSnapshots, RemoteLearner, fetch_weights
from covey.backends.distributed.sampler import RemoteSampler
from covey.backends.distributed.workers import WorkerGroup
from covey.backends.spec import Backend, BackendSpec
from covey.config.settings import LoraSettings, Settings
from covey.errors import InputError, missing_extra
from covey.runtime import rpc
from covey.runtime.plugins import import_path
from covey.runtime.rpc import Worker
from covey.types import Weights

_WORKER_SETTINGS = ("device", "dtype", "quantize", "seed", "lora", "optimizer", "learner")
# A `learner.timeout` that suits a step may be too short to fetch and load a model.
_SECONDS_TO_START = 1800


def check(spec: BackendSpec) -> None:
    """Refuse settings that cannot work, before any worker is started."""
    settings = spec.settings
    if settings.learner.strategy == "deepspeed" and find_spec("deepspeed") is None:
        raise missing_extra('learner.strategy = "deepspeed"', "deepspeed")
    if sends_merged(settings) and settings.quantize:
        raise InputError('sampler.sync: an adapter cannot be merged into 4 bits. Use "adapter".')


def sends_merged(settings: Settings) -> bool:
    """Whether weight sync sends replicas the whole model, with the LoRA adapter merged in."""
    sampler = settings.sampler
    return sampler.backend == "ray" and sampler.sync == "merged" and settings.lora.rank > 0


def assemble(
    spec: BackendSpec,
    ranks: Sequence[Worker],
    resources: ExitStack,
    replicas: Sequence[Worker] = (),
    snapshot: Callable[[WorkerGroup, int], Weights] = fetch_weights,
) -> Backend:
    """Load the model in every worker, and return the learner and samplers that call them.

    `replicas` only sample. Unless the ranks sample, `snapshot` takes the weights for weight sync.
    """
    settings = spec.settings
    strategy = _choose_strategy(settings, len(ranks))
    facts, lines = _start_workers(spec, ranks, replicas, strategy, resources)
    group = resources.enter_context(closing(WorkerGroup(ranks, settings.learner.timeout)))
    # A rank that samples may be busy with a call to the learner.
    rank_timeout = max(settings.sampler.timeout, settings.learner.timeout)

    def exact_sampler(version: int) -> RemoteSampler:
        group.ask_all("rank.evaluate", version)
        return RemoteSampler(ranks, "rank.exact", rank_timeout, group.check, spec.episodes)

    timeout = settings.sampler.timeout if replicas else rank_timeout
    on_ranks = settings.sampler.backend == "builtin"
    learner = RemoteLearner(
        group,
        RankSnapshots(group) if on_ranks else partial(snapshot, group),
        as_trees=facts["path"] == "fast",
    )
    lines["learner"] = f"{len(ranks)} ranks, {strategies.NAMES[strategy]}" if strategy else "1 rank"
    if on_ranks:
        lines["sampler"] = "on the ranks"
    elif replicas:
        sent = "merged" if sends_merged(settings) else "adapter" if settings.lora.rank else "all"
        int8 = ", int8" if facts["sampler_precision"] == "int8" else ""
        lines["sampler"] = f"{len(replicas)} × Ray replica{int8}; weights sent: {sent}"
    return Backend(
        RemoteSampler(replicas or ranks, "rollouts", timeout, group.check, spec.episodes),
        learner,
        exact_sampler,
        facts | {"ranks": len(ranks), "strategy": strategy, "replicas": len(replicas)},
        lines,
    )


def _choose_strategy(settings: Settings, ranks: int) -> str | None:
    if ranks == 1:
        return None
    if settings.learner.strategy == "auto":
        return "ddp" if settings.lora.rank else "fsdp"
    return settings.learner.strategy


def _start_workers(
    spec: BackendSpec,
    ranks: Sequence[Worker],
    replicas: Sequence[Worker],
    strategy: str | None,
    resources: ExitStack,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Load the model everywhere, and let the ranks meet. Returns the facts and the summary."""
    settings, workers = spec.settings, [*ranks, *replicas]
    timeout = max(settings.learner.timeout, _SECONDS_TO_START)
    everyone = resources.enter_context(closing(WorkerGroup(workers, timeout)))
    machines = everyone.ask_all("prepare", import_path(), str(Path.cwd()))
    per_machine, calls = Counter(machines), {}
    for number, machine in enumerate(machines):
        learns = number < len(ranks)
        role = Role(
            rank=number if learns else None,
            ranks=len(ranks),
            strategy=strategy,
            samples=not learns or settings.sampler.backend == "builtin",
            overlaps=local.overlaps(settings),
            local_workers=per_machine[machine],
            logs_loading=number in (0, len(ranks)),
        )
        calls[number] = _open_call(spec, role)
    opened = everyone.ask(calls)
    memories = [facts["memory"] for facts, _ in opened]
    memories[: len(ranks)] = [min(memories[: len(ranks)])] * len(ranks)
    place = everyone.ask({0: rpc.call("listen")})[0] if strategy else None
    calls = {number: rpc.call("join", place, memory) for number, memory in enumerate(memories)}
    everyone.ask(calls, collective=True)
    facts, lines = opened[0]
    precision = opened[-1][0]["sampler_precision"]
    return facts | {"memory": memories[0], "sampler_precision": precision}, lines


def _open_call(spec: BackendSpec, role: Role) -> bytes:
    """The call that loads a worker's model. It leaves out the user's data and rewards."""
    kept = {name: getattr(spec.settings, name) for name in _WORKER_SETTINGS}
    if role.rank is None and sends_merged(spec.settings):
        kept["lora"] = LoraSettings(rank=0)
    worker_spec = replace(
        spec,
        settings=Settings(model=spec.source.name, **kept),
        precision=spec.precision if role.samples else "same",
    )
    # A file whose name would hide a library was loaded under one that a worker cannot import.
    for name in [name for name in sys.modules if name.startswith("covey_plugin_")]:
        cloudpickle.register_pickle_by_value(sys.modules[name])
    try:
        return rpc.call("open", worker_spec, role)
    except Exception as error:
        raise InputError(
            f"model: it cannot be sent to a worker ({error}). Save it, and give its folder."
        ) from None
