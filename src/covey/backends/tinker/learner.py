"""The Tinker learner. The service holds the adapter and its optimizer; the loss is taken here."""

import json
import logging
import math
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tinker

from covey.backends.tinker import download, traces
from covey.backends.tinker.connection import Connection
from covey.backends.tinker.sampler import ServiceWeights
from covey.config.settings import OptimizerSettings
from covey.contracts import WEIGHTS_FILE, Loss
from covey.errors import InputError, RunError
from covey.models import checkpoint
from covey.types import Logprobs, Metrics, TrainSequence

_STATE_FILE = "tinker.json"
_NORM = "unclipped_grad_l2:mean"
_SCRATCH_SECONDS = 3600


class TinkerLearner:
    def __init__(
        self,
        connection: Connection,
        model: str,
        rank: int,
        parts: Mapping[str, bool],
        optimizer: OptimizerSettings,
        seed: int,
    ) -> None:
        self._connection = connection
        self._wait = connection.wait
        self._model = model
        self._lora = {"rank": rank, "seed": seed, **parts}
        self._optimizer = optimizer
        self._saved: set[str] = set()
        self._has_norms = True
        self._client = self._new_client()
        self._sampling_client: Any = None
        self._has_gradient = False
        self._is_finite = True

    def logprobs(
        self, batch: Sequence[TrainSequence], *, reference: bool = False
    ) -> list[Logprobs]:
        if not batch:
            return []
        client = self._untrained if reference else self._client
        scoring = client.forward(list(map(traces.datum, batch)), "cross_entropy")
        outputs = self._wait("score a batch", scoring).loss_fn_outputs
        pairs = zip(batch, outputs, strict=True)
        return [traces.scores(trace, output["logprobs"].to_torch()) for trace, output in pairs]

    def backward(self, batch: Sequence[TrainSequence], loss: Loss) -> list[Logprobs]:
        if not batch:
            return []
        data, custom = list(map(traces.datum, batch)), traces.CustomLoss(batch, loss)
        self._wait("take a gradient", self._client.forward_backward_custom(data, custom))
        self._has_gradient |= custom.sound or custom.overflowed
        if custom.error:
            raise custom.error
        self._is_finite &= custom.sound
        return custom.scores

    def step(self, lr: float) -> float:
        if not (self._is_finite and self._has_gradient):
            norm = 0.0 if self._is_finite else math.nan
            self.discard()
            return norm
        own = self._optimizer
        adam = tinker.AdamParams(
            learning_rate=lr,
            beta1=own.betas[0],
            beta2=own.betas[1],
            eps=own.eps,
            weight_decay=own.weight_decay,
            grad_clip_norm=own.max_grad_norm,
        )
        reported = self._wait("take an optimizer step", self._client.optim_step(adam)).metrics or {}
        self._use(self._client)
        self._has_norms = _NORM in reported
        return float(reported.get(_NORM, 0.0))

    def discard(self) -> None:
        """The API cannot clear a gradient, but a saved state has none."""
        if self._has_gradient:
            path = self._save_state(_SCRATCH_SECONDS)
            self._restore(path)
            self._delete(path)
        self._is_finite = True

    def weights(self, version: int) -> ServiceWeights:
        if self._sampling_client is None:
            saving = self._client.save_weights_and_get_sampling_client()
            self._sampling_client = self._wait("pass the weights to its sampler", saving)
        return ServiceWeights(version, {}, client=self._sampling_client)

    def merge(self, step: int) -> None:
        raise ValueError("Tinker cannot change its base model.")

    def save(self, folder: Path) -> None:
        """The state's address on the service, and a copy of the adapter for local use."""
        path = self._save_state(None)
        (folder / _STATE_FILE).write_text(json.dumps({"path": path}) + "\n")
        # States that this process saved follow their checkpoints, once the run has pruned those.
        kept = {_state_path(file.parent) for file in folder.parent.glob(f"*/{_STATE_FILE}")}
        for pruned in self._saved - kept:
            self._delete(pruned)
        self._saved = self._saved & kept | {path}
        try:
            with TemporaryDirectory(dir=folder) as scratch:
                self.export(Path(scratch))
                checkpoint.write(download.as_checkpoint(Path(scratch)), folder / WEIGHTS_FILE)
        except RunError as error:
            logging.getLogger("covey").warning(
                "This checkpoint can be resumed, but has no copy of the adapter. %s", error
            )

    def load(self, folder: Path) -> None:
        if (path := _state_path(folder)) is None:
            raise InputError(
                f"{folder} has no readable {_STATE_FILE}, and Tinker goes on only from a state "
                "that it saved itself. Start a new run, in a new folder."
            )
        self._restore(path)

    def export(self, folder: Path) -> None:
        download.fetch_adapter(self._connection, self._client, self._model, folder)

    def metrics(self) -> Metrics:
        return {} if self._has_norms else {"grad_norm": None}

    @cached_property
    def _untrained(self) -> Any:
        """A new adapter adds nothing, so this scores as the base model does."""
        return self._new_client()

    def _new_client(self) -> Any:
        creating = self._connection.service.create_lora_training_client(self._model, **self._lora)
        what = f"start on the model {self._model}, with lora.rank {self._lora['rank']}"
        return self._wait(what, creating, user_error=InputError)

    def _use(self, client: Any) -> None:
        """Its weights are new, and it has no gradient."""
        self._client, self._sampling_client = client, None
        self._has_gradient, self._is_finite = False, True

    def _save_state(self, ttl_seconds: int | None) -> str:
        saving = self._client.save_state(f"covey-{secrets.token_hex(8)}", ttl_seconds)
        return str(self._wait("save its state", saving).path)

    def _restore(self, path: str) -> None:
        loading = self._connection.service.create_training_client_from_state_with_optimizer(path)
        self._use(self._wait("load the saved state", loading, user_error=InputError))

    def _delete(self, path: str) -> None:
        with suppress(RunError):  # One too many only takes room.
            self._wait(
                "delete a state", self._connection.rest.delete_checkpoint_from_tinker_path(path)
            )


def _state_path(folder: Path) -> str | None:
    try:
        return str(json.loads((folder / _STATE_FILE).read_bytes())["path"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
