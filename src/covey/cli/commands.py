"""Every `covey` command, with its arguments and help.

Each command imports what it needs only when it runs, so that `--help` answers at once, without
torch or pydantic. `covey.training` is imported after the settings are checked, for the same reason.
"""

import math
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from covey.errors import InputError, missing_extra
from covey.runtime.garbage import no_garbage_collection

app = typer.Typer(
    help="Train language models by reinforcement learning from checkable rewards.",
    epilog="Start with: covey train arithmetic",
    no_args_is_help=True,
    rich_markup_mode=None,  # Plain help is drawn in half the time.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def complete_argument(incomplete: str) -> list[str]:
    """Shell completion for `CONFIG KEY=VALUE`: recipes, settings, config files and folders."""
    from covey.config.loading import recipes
    from covey.config.parsing import SUFFIXES
    from covey.config.schema import all_keys

    keys = list(all_keys())
    tables = {key.rpartition(".")[0] for key in keys}
    words = [*recipes(), *(f"{key}=" for key in keys if key not in tables)]
    folder = incomplete[: incomplete.rfind("/") + 1]
    for path in sorted(Path(folder).expanduser().glob("[!.]*")):
        if path.is_dir() or path.suffix in SUFFIXES:
            words.append(folder + path.name)
    return [word for word in words if word.startswith(incomplete)]


_PROMPTS_PER_BATCH = 32
# `--steps 10` reaches the command, which can then say how a setting is written.
_TAKES_SETTINGS = {"ignore_unknown_options": True}
_RECIPES = sorted(file.stem for file in Path(__file__).parents[1].glob("recipes/*.toml"))
_ConfigAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="CONFIG KEY=VALUE",
        show_default=False,
        help="A TOML, YAML or JSON file, a recipe, or a run folder (RUN, RUN@STEP or RUN@best); "
        "then settings that override it, such as steps=10 optimizer.lr=1e-4.",
        autocompletion=complete_argument,
    ),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"covey {version('covey')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command(context_settings=_TAKES_SETTINGS, epilog=f"Recipes: {', '.join(_RECIPES)}")
def train(arguments: _ConfigAndOverrides = None) -> None:
    """Train a model, or resume the run that `out` holds."""
    from covey.backends.distributed import torchrun
    from covey.cli import inputs, results, stderr

    with (
        stderr.handling_errors() as console,
        inputs.suggesting_command("train", *(arguments or [])),
    ):
        torchrun.join()
        settings = inputs.for_training(arguments or [])
        with stderr.noting_resume_point(str(settings.out)), stderr.display(console) as progress:
            with no_garbage_collection():
                from covey import training

            training.train(settings, progress)
        results.print_training(str(settings.out), progress.first, progress.last)


@app.command("eval", context_settings=_TAKES_SETTINGS)
def evaluate(
    arguments: _ConfigAndOverrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    save: Annotated[
        Path | None, typer.Option(help="Write the completions here, not under runs/evals.")
    ] = None,
) -> None:
    """Evaluate a model, or a run's checkpoint, on the held-out data."""
    from covey.cli import inputs, results, stderr
    from covey.run.logs import save_completions
    from covey.runtime import terminal

    with stderr.handling_errors() as console:
        settings, checkpoint = inputs.for_evaluation(arguments or [])
        save = inputs.completions_file(save, settings)
        # What a reward function prints must not get between the reader and the JSON.
        with (
            redirect_stdout(sys.stderr),
            stderr.display(console, report_evaluations=False) as progress,
        ):
            from covey import training

            evaluation = training.evaluate(settings, checkpoint, progress)
        (results.print_evaluation_json if as_json else results.print_evaluation)(evaluation)
        save_completions(evaluation, save)
        console.print(terminal.labelled("The completions are in ", str(save), ""))


@app.command()
def sample(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub id, a model's folder, RUN or RUN@STEP.")
    ],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The user's message.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="Settings, such as rollout.top_p=0.9."),
    ] = None,
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="How many completions.")] = 1,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest completion (rollout.max_tokens).")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy. By default rollout.temperature.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="An image to show. Repeat the option for several."),
    ] = None,
) -> None:
    """Print a model's completions of a prompt."""
    from covey.cli import inputs, results, stderr

    if not math.isfinite(temperature or 0):
        raise typer.BadParameter("must be a finite number.", param_hint="--temperature")
    options = {"rollout.max_tokens": max_tokens, "seed": seed}
    given = [f"{key}={value}" for key, value in options.items() if value is not None]
    with stderr.handling_errors() as console:
        settings, checkpoint = inputs.for_sampling(model, [*(overrides or []), *given])
        if temperature is None:
            temperature = settings.rollout.temperature
        images = inputs.images(image or [])
        with stderr.display(console) as progress:
            progress.working("sampling")
            from covey import training

            completions = training.sample(settings, checkpoint, prompt, count, temperature, images)
        results.print_completions(completions)


@app.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or RUN@STEP.")],
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A new folder. Optional with --push.")
    ] = None,
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        typer.Option(
            help="auto is the starting model's type, or float32 if rounding would undo training."
        ),
    ] = "auto",
    push: Annotated[
        str | None,
        typer.Option(
            metavar="OWNER/NAME", help="Upload it to this private repository on the hub too."
        ),
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="With --push: the repository is public.")
    ] = False,
) -> None:
    """Write a run's model, with its adapter merged in, as a Hugging Face folder."""
    from covey.cli import stderr
    from covey.cli.export import export_model

    if folder is None and push is None:
        raise typer.BadParameter("name a new folder, or give --push.", param_hint="DIR")
    if public and push is None:
        raise typer.BadParameter("needs --push OWNER/NAME.", param_hint="--public")
    with stderr.handling_errors() as console:
        export_model(run, folder, dtype, push, public, console)


@app.command(context_settings=_TAKES_SETTINGS)
def check(
    arguments: _ConfigAndOverrides = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(
            metavar="GIB",
            min=1,
            max=2**20,
            help="Only estimate each rank's memory, for GPUs of this size. Loads no weights.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
) -> None:
    """Try a setup in about a minute, and say what would go wrong."""
    from covey.cli import stderr
    from covey.cli.check import check_setup

    if not math.isfinite(gpu_memory or 0):
        raise typer.BadParameter("must be a finite number.", param_hint="--gpu-memory")
    with stderr.handling_errors() as console:
        size = int(gpu_memory * 2**30) if gpu_memory else None
        check_setup(arguments or [], size, as_json, console)


@app.command(context_settings=_TAKES_SETTINGS)
def data(
    arguments: _ConfigAndOverrides = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every example, as one line of JSON each.")
    ] = False,
) -> None:
    """Show the training examples as covey reads them. Loads no weights."""
    from covey.cli import stderr
    from covey.cli.data import show

    with stderr.handling_errors() as console:
        show(arguments or [], as_json, console)


@app.command()
def score(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Data with a `completion` column in each row.")
    ],
    reward: Annotated[
        list[str],
        typer.Option(
            metavar="NAME...",
            help="Built-in rewards, file.py:name, or tables such as '{name=exact,weight=2}'.",
        ),
    ],
    more: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="The limit that cosine and overlong measure against.")
    ] = 256,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for one call.")] = 60,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each row.")
    ] = False,
) -> None:
    """Grade the completions in a data file. Loads no model.

    After FILE, settings such as data.columns.answer=gold name its columns.
    """
    from covey.cli import stderr
    from covey.cli.score import score_file

    with stderr.handling_errors():
        score_file(file, [*reward, *(more or [])], max_tokens, timeout, as_json)


@app.command()
def report(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="Run folders. RUN@STEP shows one up to that step."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help="By default report.html: in the folder of one whole run, and otherwise here.",
        ),
    ] = None,
) -> None:
    """Write report.html for a run, or compare several, averaging those that differ only in seed."""
    from covey.cli import results, stderr
    from covey.monitor.diagnosis import RunHistory
    from covey.monitor.report import write
    from covey.runtime import terminal

    with stderr.handling_errors():
        histories = [RunHistory.named(run) for run in runs]
        whole = len(runs) == 1 and Path(runs[0]).expanduser().is_dir()
        file = out or (histories[0].folder.report_path if whole else Path("report.html"))
        if file.suffix not in (".html", ".htm") or file.is_dir():
            raise InputError(f"--out: {file} must name a file that ends in .html.")
        file.parent.mkdir(parents=True, exist_ok=True)
        results.print_averages(write(histories, file))
        results.print_lines([terminal.labelled("The report is in ", str(file), "")])


class PhaseName(StrEnum):
    prepare = "prepare"
    generate = "generate"
    rewards = "rewards"
    train = "train"
    merge = "merge"


@app.command(context_settings=_TAKES_SETTINGS)
def phase(
    name: Annotated[
        PhaseName,
        typer.Argument(metavar="NAME", help="prepare, generate, rewards, train or merge."),
    ],
    arguments: _ConfigAndOverrides = None,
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
    """Run one of a step's five phases.

    The phases share only the run folder, so give each the same settings.
    """
    from covey.cli import inputs, stderr
    from covey.runtime import terminal

    def say(text: str) -> None:
        console.print(terminal.visible(text))

    with stderr.handling_errors() as console:
        for option, value, owner in [
            ("--shard", shard, PhaseName.generate),
            ("--shards", shards, PhaseName.generate),
            ("--batch", batch, PhaseName.generate),
            ("--allow-missing", allow_missing or None, PhaseName.rewards),
        ]:
            if value is not None and name is not owner:
                raise InputError(f"{option} is an option of the {owner} phase, not of {name}.")
        if name is PhaseName.generate:
            shard, shards = inputs.resolve_shard(shard, shards)
        from covey.backends.distributed import torchrun

        torchrun.join()
        settings = inputs.for_training(arguments or [])
        with (
            stderr.noting_resume_point(str(settings.out) if name is PhaseName.train else None),
            stderr.display(console) as progress,
        ):
            from covey.training.build import prepare_run
            from covey.training.phases import Phases

            with prepare_run(settings, progress) as run:
                phases = Phases.at(run, progress, step, begun=name is PhaseName.merge)
                if name is PhaseName.generate:
                    said = phases.generate(
                        shard or 0, shards or 1, batch or _PROMPTS_PER_BATCH, say
                    )
                elif name is PhaseName.rewards:
                    said = phases.rewards(allow_missing)
                else:
                    said = getattr(phases, name)()
        say(said)


@app.command(context_settings=_TAKES_SETTINGS)
def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a model's folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="Settings, such as out=runs/serve device=cpu."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
) -> None:
    """Serve the Tinker API on the built-in engine. The key is in COVEY_API_KEY."""
    from covey.cli import stderr
    from covey.config.serve import read

    with stderr.handling_errors():
        settings = read(model, overrides or [])
        if not all(map(find_spec, ("fastapi", "pyrage", "tinker"))):
            raise missing_extra("covey serve", "serve")
        from covey.serve import server

        server.serve(settings, host, port)
