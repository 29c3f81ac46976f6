"""The commands. Each imports what it needs when it runs, so that `--help` answers at once."""

import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.check import check
from covey.cli.completion import configs_and_keys
from covey.cli.data import data
from covey.cli.phase import phase
from covey.cli.report import report
from covey.cli.score import score
from covey.cli.serve import serve

app = typer.Typer(
    help="Train language models by reinforcement learning from checkable rewards.",
    epilog="Start with: covey train arithmetic",
    no_args_is_help=True,
    rich_markup_mode=None,  # Plain help is drawn in half the time.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)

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
        autocompletion=configs_and_keys,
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
    from covey.cli import inputs, results
    from covey.cli.failures import explained, resumable
    from covey.cli.progress import display

    with explained() as console, inputs.spelling_out("train", *(arguments or [])):
        torchrun.join()
        settings = inputs.for_training(arguments or [])
        with resumable(str(settings.out)), display(console) as progress:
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
    """Evaluate a model, or a run's checkpoint, on data.eval."""
    from covey.cli import inputs, results
    from covey.cli.failures import explained
    from covey.cli.progress import display
    from covey.run.logs import save_completions
    from covey.runtime import terminal

    with explained() as console:
        settings, checkpoint = inputs.for_evaluation(arguments or [])
        save = inputs.completions_file(save, settings)
        # What a reward function prints must not get between the reader and the JSON.
        with redirect_stdout(sys.stderr), display(console, report_evaluations=False) as progress:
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
) -> None:
    """Print a model's completions of a prompt."""
    from covey.cli import inputs, results
    from covey.cli.failures import explained
    from covey.cli.progress import display

    if not math.isfinite(temperature or 0):
        raise typer.BadParameter("must be a finite number.", param_hint="--temperature")
    options = {"rollout.max_tokens": max_tokens, "seed": seed}
    given = [f"{key}={value}" for key, value in options.items() if value is not None]
    with explained() as console:
        settings, checkpoint = inputs.for_sampling(model, [*(overrides or []), *given])
        if temperature is None:
            temperature = settings.rollout.temperature
        with display(console) as progress:
            progress.working("sampling")
            from covey import training

            completions = training.sample(settings, checkpoint, prompt, count, temperature)
        results.print_completions(completions)


@app.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or RUN@STEP.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")],
) -> None:
    """Write a run's model, with its adapter merged in, as a Hugging Face folder."""
    from covey.cli import inputs
    from covey.cli.failures import explained
    from covey.cli.progress import display
    from covey.runtime import terminal

    with explained() as console:
        settings, checkpoint = inputs.for_export(run)
        with display(console) as progress:
            progress.working("merging")
            from covey import training

            training.export(settings, checkpoint, folder)
        console.print(
            terminal.labelled(f"The model of step {checkpoint.step} is in ", str(folder), "")
        )


app.command(context_settings=_TAKES_SETTINGS)(check)
app.command(context_settings=_TAKES_SETTINGS)(data)
app.command()(score)
app.command()(report)
app.command(context_settings=_TAKES_SETTINGS)(phase)
app.command(context_settings=_TAKES_SETTINGS)(serve)
