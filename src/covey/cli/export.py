"""`covey export`: write a run's model to a folder, push it to the hub, or both."""

from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console

from covey.cli import inputs, stderr
from covey.runtime.terminal import labelled


def export_model(
    run: str, folder: Path | None, dtype: str, push: str | None, public: bool, console: Console
) -> None:
    """Run `covey export`. With no `folder`, the model is written to a temporary one."""
    settings, checkpoint = inputs.for_export(run)
    is_in = f"The model of step {checkpoint.step} is in "
    with nullcontext(folder) if folder else TemporaryDirectory(prefix="covey-export-") as into:
        with stderr.display(console) as progress:
            progress.working("merging")
            from covey.training import inference
            from covey.training.push import HubRepository

            # A wrong folder must not create a repository, nor a wrong token cost a whole export.
            inference.require_empty(Path(into))
            repository = None if push is None else HubRepository(push, public=public)
            written = inference.export(settings, checkpoint, Path(into), dtype)
        if folder:
            console.print(labelled(is_in, str(folder), ""))
        if repository:  # The hub's client shows its own progress.
            repository.upload(Path(into), f"Upload the model of step {checkpoint.step}")
            visibility = "public" if public else "private"
            console.print(labelled(f"{is_in}the {visibility} repository ", repository.url, ""))
        console.print(f"It is in {written}.")
