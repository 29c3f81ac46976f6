"""From a command's arguments to settings, and to the checkpoint that they name."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from covey.config import stored
from covey.config.settings import Settings
from covey.errors import InputError
from covey.run import Checkpoint, load_settings
from covey.run.resuming import NeedsNewRun


def for_training(arguments: Sequence[str]) -> Settings:
    return load_settings.for_training(*_split(arguments))


@contextmanager
def spelling_out(*command: str) -> Iterator[None]:
    """A refused resume then ends with the whole command that begins a new run from it."""
    try:
        yield
    except NeedsNewRun as refusal:
        raise refusal.with_command(["covey", *command]) from None


def for_evaluation(arguments: Sequence[str]) -> tuple[Settings, Checkpoint | None]:
    return load_settings.for_inference(*_split(arguments), grades=True)


def for_sampling(model: str, overrides: Sequence[str]) -> tuple[Settings, Checkpoint | None]:
    if stored.find_run(model) is None:
        return load_settings.for_inference(None, overrides, {"model": model}, grades=False)
    return load_settings.for_inference(model, overrides, grades=False)


def for_export(run: str) -> tuple[Settings, Checkpoint]:
    if stored.find_run(run) is None:
        raise InputError(
            f"{run} is no run folder. Name the `out` of a run, as RUN, RUN@STEP or RUN@best."
        )
    settings, checkpoint = load_settings.for_inference(run, grades=False)
    assert checkpoint is not None
    return settings, checkpoint


def completions_file(given: Path | None, settings: Settings) -> Path:
    """Where `covey eval` saves its completions. It never overwrites."""
    name = f"{Path(str(settings.out)).name}-{datetime.now():%Y%m%d-%H%M%S-%f}.jsonl"
    file = given or Path("runs", "evals", name)
    if file.exists():
        raise InputError(f"--save: {file} is there already. Name a new file.")
    return file


def _split(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """The config, if any, and the overrides. A path may hold `=` too: `runs/lr=1e-4`."""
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
