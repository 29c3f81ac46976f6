"""What the training and sampling calls do. Those that return a promise do their work later."""

import asyncio
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from covey.config.serve import Limits
from covey.errors import InputError
from covey.serve.base import Base
from covey.serve.batches import Bounds, read_batch
from covey.serve.bodies import check_protobuf
from covey.serve.futures import Futures, Result
from covey.serve.sampler import SharedSampler, Snapshot
from covey.serve.sampling import read_job
from covey.serve.sessions import Client, Sessions
from covey.serve.store import Record, Store, expiry
from covey.serve.trainer import Trainer, adam_settings
from covey.serve.worker import Worker

Promise = dict[str, Any]


class Service:
    def __init__(self, base: Base, store: Store, worker: Worker, limits: Limits) -> None:
        self.base = base
        self.store = store
        self.sessions = Sessions(limits)
        self.futures = Futures(int(limits.queue_mb * 2**20))
        self._worker = worker
        self._limits = limits
        self.bounds = Bounds(base.vocabulary, base.longest, int(limits.request_mb * 2**20))
        self._sampler = SharedSampler(base)
        self._creating = asyncio.Lock()

    async def create_model(self, asked: types.CreateModelRequest) -> Promise:
        self.base.require(asked.base_model)
        _require_adam(asked.optimizer_config)
        if (lora := asked.lora_config) is None or not 0 < lora.rank <= self._limits.rank:
            raise InputError(
                f"rank must be from 1 to {self._limits.rank}, the server's limits.rank."
            )
        seed = secrets.randbits(63) if lora.seed is None else lora.seed
        parts = {"attn": lora.train_attn, "mlp": lora.train_mlp, "unembed": lora.train_unembed}
        return self._create(
            asked, lambda: Trainer(self.base, self.base.new_adapter(lora.rank, seed, **parts), {})
        )

    async def load_weights(self, asked: types.LoadWeightsRequest) -> Promise:
        self.base.require(asked.base_model)
        _require_adam(asked.optimizer_config)
        record = self._record(asked.path)

        def load() -> Trainer:
            moments = self.store.moments(asked.path) if asked.optimizer else {}
            return Trainer(self.base, self.store.adapter(record), moments)

        return self._create(asked, load)

    async def forward_backward(self, body: bytes) -> Promise:
        descriptor = pb.ForwardBackwardRequest.DESCRIPTOR
        await asyncio.to_thread(check_protobuf, body, descriptor, self.bounds.tokens)
        try:
            asked = pb.ForwardBackwardRequest.FromString(body)
        except DecodeError:
            raise InputError("The body is not a ForwardBackwardRequest in protobuf.") from None
        return self._in_order(
            asked, lambda trainer: trainer.run(read_batch(asked, self.bounds)), len(body)
        )

    async def optim_step(self, asked: types.OptimStepRequest) -> Promise:
        return self._in_order(asked, lambda own: own.step(adam_settings(asked.optim_params)))

    async def save_weights(self, asked: types.SaveWeightsRequest) -> Promise:
        return self._save(asked, "weights")

    async def save_weights_external(self, asked: types.SaveWeightsExternalRequest) -> Promise:
        return self._save(asked, "external_weights")

    async def save_weights_for_sampler(self, asked: types.SaveWeightsForSamplerRequest) -> Promise:
        if asked.path is not None:
            return self._save(asked, "sampler_weights")
        client = self.sessions.client(asked.model_id)
        sampler_id = _sampler_id(asked.model_id.partition(":")[0], asked.sampling_session_seq_id)

        async def copy() -> Result:
            if asked.kind != "snapshot":
                raise InputError(f'kind: this server has only "snapshot", not "{asked.kind}".')
            adapter = await self._worker.alone(client.trainer.adapter.to, "cpu")
            snapshot = Snapshot(object(), lambda: adapter)
            self.sessions.add_sampler(sampler_id, snapshot, copy_of=asked.model_id)
            return {"sampling_session_id": sampler_id}

        return self._queue(asked, client, copy)

    async def create_sampling_session(self, asked: types.CreateSamplingSessionRequest) -> Result:
        self.base.require(asked.base_model)
        snapshot = Snapshot("base", lambda: None)
        if asked.model_path:
            record = self._record(asked.model_path)
            load = partial(self.store.adapter, record)
            snapshot = Snapshot((record.path, record.time), load, record.path)
        sampler_id = _sampler_id(asked.session_id, asked.sampling_session_seq_id)
        self.sessions.add_sampler(sampler_id, snapshot)
        return {"sampling_session_id": sampler_id}

    async def asample(self, asked: types.SampleRequest) -> Promise:
        if asked.sampling_session_id is None or asked.seq_id is None:
            raise InputError("A sampling request needs a sampling_session_id and a seq_id.")
        snapshot = self.sessions.sampler(asked.sampling_session_id)
        job = read_job(asked, self.bounds, self.base.source.end_tokens)
        request_id = f"{asked.sampling_session_id}:{asked.seq_id}"
        work = partial(
            self._worker.together, snapshot.key, partial(self._sampler.run, snapshot, job)
        )
        sequence_ids = [f"{request_id}:{index}" for index in range(asked.num_samples)]
        promise = self.futures.submit(request_id, job.size, work, expendable=True)
        return promise | {"sample_sequence_ids": sequence_ids}

    def _create(self, asked: Any, build: Callable[[], Trainer]) -> Promise:
        if not 0 <= asked.model_seq_id < 2**63 or ":" in asked.session_id:
            raise InputError("session_id and model_seq_id are not those of a session.")
        clients = self.sessions.touch(asked.session_id).clients
        model_id = f"{asked.session_id}:train:{asked.model_seq_id}"

        async def create() -> Result:
            async with self._creating:
                if model_id not in clients:
                    self.sessions.make_room_for_client()
                    clients[model_id] = Client(await self._worker.alone(build))
            return {"model_id": model_id}

        return self.futures.submit(f"{model_id}:new", 0, create)

    def _save(self, asked: Any, kind: str) -> Promise:
        def save(trainer: Trainer) -> Result:
            if getattr(asked, "age_encryption_recipients", None):
                raise InputError("age_encryption_recipients: this server does not encrypt.")
            overwrite = getattr(asked, "overwrite", False)
            record = Record(
                path=self.store.new_path(asked.model_id, kind, asked.path, overwrite=overwrite),
                base_model=self.base.name,
                fingerprint=self.base.source.fingerprint,
                shape=trainer.adapter.shape,
                time=time.time(),
                expires=expiry(asked.ttl_seconds),
                user_metadata=getattr(asked, "user_metadata", None),
            )
            moments = trainer.optimizer.state() if kind == "weights" else None
            self.store.save(record, trainer.adapter, moments)
            return {"path": record.path}

        return self._in_order(asked, save, len(asked.model_dump_json()))

    def _in_order(self, asked: Any, work: Callable[[Trainer], Result], size: int = 0) -> Promise:
        """`work` checks the request too, so that one which is refused still takes its turn."""
        client = self.sessions.client(asked.model_id)
        return self._queue(asked, client, partial(self._worker.alone, work, client.trainer), size)

    def _queue(self, asked: Any, client: Client, work: Any, size: int = 0) -> Promise:
        if not asked.seq_id:
            raise InputError("A training client's request needs a seq_id, counted from 1.")
        start = partial(client.order.queue, asked.seq_id, work)
        return self.futures.submit(f"{asked.model_id}:{asked.seq_id}", size, start)

    def _record(self, path: str) -> Record:
        record = self.store.record(path)
        if record.fingerprint != self.base.source.fingerprint:
            raise InputError(
                f"{path} was trained on {record.base_model}, whose weights are not this server's."
            )
        return record


def _sampler_id(session_id: str, number: int | None) -> str:
    return f"{session_id}:sample:{number}"


def _require_adam(config: Any) -> None:
    if config is not None and config.type != "adamw":
        raise InputError(f"optimizer: this server has only Adam, not {config.type}.")
