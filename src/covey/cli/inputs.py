"""Turn a command's arguments into settings, and into the checkpoint that they name."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from covey.config import stored
from covey.config.settings import Settings
from covey.errors import BadImage, InputError
from covey.images import Image, as_image
from covey.run import Checkpoint, load_settings
from covey.run.folder import named_run
from covey.run.resuming import NeedsNewRun


def for_training(arguments: Sequence[str]) -> Settings:
    return load_settings.for_training(*_split(arguments))


@contextmanager
def suggesting_command(*command: str) -> Iterator[None]:
    """End the message of a refused resume with this command, changed to begin a new run."""
    try:
        yield
    except NeedsNewRun as refusal:
        raise refusal.with_command(["covey", *command]) from None


def for_evaluation(arguments: Sequence[str]) -> tuple[Settings, Checkpoint | None]:
    return load_settings.for_inference(*_split(arguments), grades=True)


def for_sampling(model: str, overrides: Sequence[str]) -> tuple[Settings, Checkpoint | None]:
    """The settings for `covey sample`, whose `model` may be a model or a run."""
    if stored.find_run(model) is None:
        return load_settings.for_inference(None, overrides, {"model": model}, grades=False)
    return load_settings.for_inference(model, overrides, grades=False)


def images(files: Sequence[Path]) -> list[Image]:
    """The images that `--image` names."""
    try:
        return [as_image(file) for file in files]
    except BadImage as cause:
        raise InputError(f"--image: {cause}") from None


def for_export(run: str) -> tuple[Settings, Checkpoint]:
    named_run(run)  # A config or a model would pass below, and has no checkpoint.
    settings, checkpoint = load_settings.for_inference(run, grades=False)
    assert checkpoint is not None
    return settings, checkpoint


def completions_file(given: Path | None, settings: Settings) -> Path:
    """The file for `covey eval`'s completions, which must not exist yet."""
    name = f"{Path(str(settings.out)).name}-{datetime.now():%Y%m%d-%H%M%S-%f}.jsonl"
    file = given or Path("runs", "evals", name)
    if file.exists():
        raise InputError(f"--save: {file} is there already. Name a new file.")
    return file


def resolve_shard(shard: int | None, shards: int | None) -> tuple[int, int]:
    """This process's shard and the number of shards: from the options, else `srun`, else one."""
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


def _split(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Split `CONFIG KEY=VALUE...` into the two. A path may hold `=` too, as in `runs/lr=1e-4`."""
    for argument in arguments:
        if argument.startswith("-"):
            name = argument.lstrip("-").partition("=")[0].replace("-", "_")
            raise InputError(f"{argument}: no such option. A setting is written {name}=VALUE.")
    overrides = list(arguments)
    for argument in arguments:
        if "=" not in argument or os.path.lexists(argument) or stored.find_run(argument):
            overrides.remove(argument)
            return argument, overrides
    return None, overrides
