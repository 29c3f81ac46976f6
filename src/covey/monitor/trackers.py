"""Experiment trackers: send a run's metrics to TensorBoard, Weights & Biases and MLflow."""

import logging
import re
import secrets
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, Protocol

from covey.config.sections import LogSettings
from covey.errors import RunError, missing_extra
from covey.monitor.diagnosis import RunHistory, shareable_settings
from covey.runtime import files
from covey.runtime.credentials import masked

Scalars = dict[str, float]

_SECONDS_TO_FINISH = 90
_MLFLOW_KEY_LENGTH, _MLFLOW_VALUE_LENGTH = 250, 6000

_logger = logging.getLogger("covey")


class Service(Protocol):
    """A connection to one tracking service. `note` records a finding of the diagnosis as text."""

    next_step: int
    """The first step that the service lacks."""

    def log(self, step: int, scalars: Scalars) -> None: ...

    def note(self, step: int, key: str, text: str) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    """Writes event files under the run's `tensorboard/` folder."""

    def __init__(self, settings: LogSettings, history: RunHistory) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = history.folder.path / "tensorboard" / (settings.name or "").replace("/", "-")
        resumed = history.step > 1 and any(folder.glob("*tfevents*"))
        self.next_step = history.step if resumed else 0
        # The purge hides what a killed process logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder), purge_step=self.next_step)

    def log(self, step: int, scalars: Scalars) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def note(self, step: int, key: str, text: str) -> None:
        as_code = "".join(f"    {line}\n" for line in text.splitlines())  # It is read as Markdown.
        self._writer.add_text(f"diagnosis/{key}", as_code, step)

    def close(self, failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Logs to one W&B run, whose id is kept in the run folder so that a resume continues it."""

    def __init__(self, settings: LogSettings, history: RunHistory) -> None:
        import wandb

        online = wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
        # Left to itself it would ask for a key, from behind the progress display.
        if online and wandb.run is None and not wandb.login(prompt=False, verify=False):
            raise RunError("nobody is logged in. Run `wandb login`, or set WANDB_MODE=offline")
        folder = history.folder.path.resolve()
        self._run = wandb.init(
            project=settings.project,
            name=settings.name or folder.name,
            id=_run_id(folder / "wandb"),
            dir=str(folder),
            config=shareable_settings(history.record),
            resume="allow" if online else None,
            reinit="create_new",  # The caller's run, if there is one, is left alone.
            settings=wandb.Settings(
                console="off",
                quiet=True,
                finish_timeout=_SECONDS_TO_FINISH,
                # The command line, the script and git's remote may each hold a credential.
                x_disable_meta=True,
                save_code=False,
                disable_git=True,
            ),
        )
        # Online, the service knows how far it got. Offline, each process writes the whole run.
        self.next_step: int = self._run.step

    def log(self, step: int, scalars: Scalars) -> None:
        if step >= self.next_step:
            self._run.log(scalars, step=step, commit=True)
            self.next_step = step + 1
        elif step == self.next_step - 1:  # An evaluation after the last step. RunHistory is final.
            self._run.summary.update(scalars)

    def note(self, step: int, key: str, text: str) -> None:
        self._run.summary[f"diagnosis/{key}"] = text

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class MLflow:
    """Logs to one MLflow run, which a resume finds again by a tag that the run folder keeps.

    MLflow's own id would hold in one store only. By the tag, a run that moves to another store or
    experiment, or that was deleted there, is sent afresh.
    """

    def __init__(self, settings: LogSettings, history: RunHistory) -> None:
        from mlflow import MlflowClient

        # With a client of its own, the caller's active run is left alone.
        self._client = client = MlflowClient()
        folder = history.folder.path.resolve()
        experiment, tag = self._experiment_id(settings.project), _run_id(folder / "mlflow")
        found = client.search_runs([experiment], f"tags.`covey.id` = '{tag}'", max_results=1)
        run = found[0] if found else client.create_run(experiment, tags={"covey.id": tag})
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING", settings.name or folder.name)
        self._log_settings(shareable_settings(history.record), run.data.params, run.data.tags)
        self.next_step = int(run.data.tags.get("covey.step", -1)) + 1

    def _experiment_id(self, name: str) -> str:
        from mlflow import MlflowException

        if self._client.get_experiment_by_name(name) is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException as error:  # Another run of a sweep may have been first.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return self._client.get_experiment_by_name(name).experiment_id

    def _log_settings(
        self, settings: Mapping[str, Any], params: Mapping[str, str], tags: Mapping[str, str]
    ) -> None:
        """A parameter can never change, so a setting that a resume has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        new, changed = [], []
        for name, value in settings.items():
            key, changed_key = _mlflow_key(name), _mlflow_key(f"changed/{name}")
            # A default of 60 comes back from the run's record as 60.0.
            is_whole = isinstance(value, float) and value.is_integer()
            text = str(int(value) if is_whole else value)[:_MLFLOW_VALUE_LENGTH]
            if key not in params:
                new.append(Param(key, text))
            elif text != tags.get(changed_key, params[key]):
                changed.append(RunTag(changed_key, text))
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def log(self, step: int, scalars: Scalars) -> None:
        from mlflow.entities import Metric, RunTag

        scalars = {_mlflow_key(name): float(value) for name, value in scalars.items()}
        if step < self.next_step:
            # MLflow would keep both values of a step that is done again. Its evaluation may be new.
            scalars = {
                key: value
                for key, value in scalars.items()
                if key.startswith("eval/") and not self._has(key, step)
            }
        self.next_step = max(self.next_step, step + 1)
        now = int(time.time() * 1000)
        metrics = [Metric(key, value, now, step) for key, value in scalars.items()]
        progress = RunTag("covey.step", str(self.next_step - 1))
        self._client.log_batch(self._id, metrics, tags=[progress], synchronous=True)

    def _has(self, key: str, step: int) -> bool:
        return any(each.step == step for each in self._client.get_metric_history(self._id, key))

    def note(self, step: int, key: str, text: str) -> None:
        name = _mlflow_key(f"diagnosis/{key}")
        self._client.set_tag(self._id, name, text[:_MLFLOW_VALUE_LENGTH], synchronous=True)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def _mlflow_key(name: str) -> str:
    """A name as MLflow accepts it: a short, plain relative path. Distinct names stay distinct."""
    name = name.replace("pass@", "pass_at_")
    parts = (re.sub(r"[^\w .-]|^\.+|^$", "_", part) for part in name.split("/"))
    key = "/".join(parts)[:_MLFLOW_KEY_LENGTH]
    if key == name:
        return key
    suffix = f"-{zlib.crc32(name.encode(errors='replace')):08x}"
    return key[: _MLFLOW_KEY_LENGTH - len(suffix)] + suffix


def _run_id(folder: Path) -> str:
    """The run's id in one tracker. It is made on first use, and kept in that tracker's folder."""
    file = folder / "run-id"
    if not file.exists():
        folder.mkdir(exist_ok=True)
        files.write_file(file, secrets.token_hex(8).encode())
    return file.read_text().strip()


_SERVICES: dict[str, Callable[[LogSettings, RunHistory], Service]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


def require(names: Sequence[str]) -> None:
    """Refuse a tracker whose library is not installed, before the run starts."""
    for name in names:
        if find_spec(name) is None:
            raise missing_extra(f"log.trackers: {name!r}", name)


class Tracker:
    """Runs one service on a background thread, so that no fault or hang holds up training."""

    def __init__(self, name: str, settings: LogSettings, history: RunHistory) -> None:
        self._name = name
        self._tasks: SimpleQueue[Callable[[Service], None] | None] = SimpleQueue()
        self._failed = False
        self._thread = Thread(target=self._serve, args=(settings, [history]), daemon=True)
        self._thread.start()

    def log(self, step: int, scalars: Scalars) -> None:
        self._send(lambda service: service.log(step, scalars))

    def note(self, step: int, key: str, text: str) -> None:
        self._send(lambda service: service.note(step, key, text))

    def _send(self, task: Callable[[Service], None]) -> None:
        if self._thread.is_alive():
            self._tasks.put(task)

    def close(self, failed: bool) -> None:
        self._failed = failed
        self._tasks.put(None)
        self._thread.join(_SECONDS_TO_FINISH + 10)
        if self._thread.is_alive():
            _logger.warning("log.trackers: %s does not answer, and may lack steps.", self._name)

    def _serve(self, settings: LogSettings, once: list[RunHistory]) -> None:
        service = None
        try:
            service = self._open(settings, once.pop())  # The thread must not keep the history.
            while task := self._tasks.get():
                task(service)
            service.close(self._failed)
        except Exception as error:
            _logger.warning(
                "log.trackers: %s failed, and training goes on without it: %s. The run folder "
                "has every figure.",
                self._name,
                masked(str(error)).rstrip(".") or type(error).__name__,
            )
            if service is not None:
                with suppress(Exception):
                    service.close(failed=True)

    def _open(self, settings: LogSettings, history: RunHistory) -> Service:
        """Connect to the service, and send it the steps of the history that it lacks."""
        service = _SERVICES[self._name](settings, history)
        steps: dict[int, Scalars] = defaultdict(dict)
        for line in history.evaluations:
            steps[line["step"]] |= scalars_of(line, "eval/")
        for line in history.metrics:
            steps[line["step"]] |= scalars_of(line)
        first = service.next_step
        for step in sorted(step for step in steps if step >= first):
            service.log(step, steps[step])
        return service


def scalars_of(line: Mapping[str, Any], prefix: str = "") -> Scalars:
    """The numbers in a line of metrics or evaluations, by names such as `eval/interval/low`."""
    return dict(_numbers({key: value for key, value in line.items() if key != "step"}, prefix))


def _numbers(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if key == "interval" and isinstance(value, list):
            value = {"low": value[0], "high": value[1]}
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield prefix + key, value
