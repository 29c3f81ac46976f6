"""What `covey.train` returns."""

from pathlib import Path
from typing import Any

from covey.config import load
from covey.errors import InputError
from covey.run.folder import RunFolder
from covey.run.layout import Layout
from covey.types import Metrics


class Run:
    """A run, read from its folder."""

    def __init__(self, path: str | Path, _model: Any = None) -> None:
        self.path = Path(path).absolute()
        self._model = _model

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def metrics(self) -> list[Metrics]:
        """One dict for each step, as in `metrics.jsonl`."""
        return RunFolder(self.path).metrics()

    def load(self) -> tuple[Any, Any]:
        """The trained model and its tokenizer, as `peft` or `transformers` loads them."""
        run = RunFolder(self.path)
        folder = run.model_path
        if not folder.is_dir():
            raise InputError(f"{self.path} has no model yet. Finish it: covey train {self.path}")
        newest, step = max(Layout(self.path).checkpoints.steps(), default=0), run.model_step()
        if step is not None and newest > step:
            raise InputError(
                f"{folder} is the model of step {step}, and the run went on to step {newest} "
                f"without finishing. Finish it: covey train {self.path}. Or write the model of "
                f"either step: covey export {self.path}@STEP DIR"
            )
        from covey.models.loading import load_result

        settings = load(self.path)
        model = settings.model if self._model is None else self._model
        return load_result(folder, model, settings.trust_remote_code, nf4=bool(settings.quantize))
