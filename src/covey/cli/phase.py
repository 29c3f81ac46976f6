"""`covey phase`: one part of one step, for a cluster that gives each its own job."""

import os
from enum import StrEnum
from typing import Annotated

import typer

from covey.errors import InputError

_PROMPTS_PER_BATCH = 32


class Name(StrEnum):
    prepare = "prepare"
    generate = "generate"
    rewards = "rewards"
    train = "train"
    merge = "merge"


def phase(
    name: Annotated[
        Name, typer.Argument(metavar="NAME", help="prepare, generate, rewards, train or merge.")
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="CONFIG KEY=VALUE", help="As for train, and the same each time."),
    ] = None,
    step: Annotated[
        int | None, typer.Option(min=1, help="From 1. By default the first that is not merged.")
    ] = None,
    shard: Annotated[
        int | None, typer.Option(min=0, help="generate: which shard, from 0 ($SLURM_PROCID).")
    ] = None,
    shards: Annotated[
        int | None, typer.Option(min=1, help="generate: how many there are ($SLURM_NTASKS).")
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(min=1, help=f"generate: prompts between saves ({_PROMPTS_PER_BATCH})."),
    ] = None,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="rewards: go on without shards that are lost.")
    ] = False,
) -> None:
    """Run one of a step's five phases. They share only the run folder."""
    from covey.cli import inputs
    from covey.cli.failures import explained, resumable
    from covey.cli.progress import display
    from covey.runtime import terminal

    def say(text: str) -> None:
        console.print(terminal.visible(text))

    with explained() as console:
        given = {"--shard": shard, "--shards": shards, "--batch": batch}
        for option in (option for option, value in given.items() if value is not None):
            _only_for(Name.generate, option, name)
        if allow_missing:
            _only_for(Name.rewards, "--allow-missing", name)
        if name is Name.generate:
            shard, shards = _shard(shard, shards)
        from covey.backends.distributed import torchrun

        torchrun.join()
        settings = inputs.for_training(arguments or [])
        with (
            resumable(str(settings.out) if name is Name.train else None),
            display(console) as progress,
        ):
            from covey.training.build import set_up
            from covey.training.phases import Phases

            with set_up(settings, progress) as setup:
                phases = Phases.at(setup, progress, step, begun=name is Name.merge)
                if name is Name.generate:
                    said = phases.generate(
                        shard or 0, shards or 1, batch or _PROMPTS_PER_BATCH, say
                    )
                elif name is Name.rewards:
                    said = phases.rewards(allow_missing)
                else:
                    said = getattr(phases, name)()
        say(said)


def _only_for(owner: Name, option: str, name: Name) -> None:
    if name is not owner:
        raise InputError(f"{option} is an option of the {owner} phase, not of {name}.")


def _shard(shard: int | None, shards: int | None) -> tuple[int, int]:
    """What the options leave open comes from `srun`. With neither, there is one shard."""
    rank, tasks = (os.environ.get(name, "") for name in ("SLURM_PROCID", "SLURM_NTASKS"))
    if shards is None:
        shards = int(tasks) if tasks.isdecimal() and rank.isdecimal() else 1
    if shard is None:
        # In a job array every task has rank 0, and all of them would sample one shard.
        if shards > 1 and not (rank.isdecimal() and tasks == str(shards)):
            raise InputError(f"--shards {shards} needs --shard, from 0 to {shards - 1}.")
        shard = int(rank) if shards > 1 else 0
    if shard >= shards:
        raise InputError(
            f"--shard {shard} needs --shards {shard + 1} or more, not {shards}: they count from 0."
        )
    return shard, shards
