"""The routes that the Tinker SDK calls. All are coroutines, so they share one thread."""

import asyncio
import json
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from covey.errors import InputError
from covey.serve import bodies, checkpoint_routes
from covey.serve.gate import Gate
from covey.serve.refusals import Gone, Missing, shortened
from covey.serve.service import Service

Json = dict[str, Any]
Text = Annotated[str, Body(embed=True)]

_POLL_SECONDS = 30  # The SDK waits for 45.


def build(service: Service, key: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(Gate, key=key, bounds=service.bounds)
    for kind in (InputError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refusal)
    app.include_router(_sessions(service), prefix="/api/v1")
    app.include_router(_work(service), prefix="/api/v1")
    app.include_router(checkpoint_routes.build(service.store))
    return app


def _sessions(service: Service) -> APIRouter:
    routes, base, sessions = APIRouter(), service.base, service.sessions

    @routes.post("/client/config")
    async def config() -> Json:
        return {
            # So the SDK sends a request only once the one before it has arrived or been given up.
            "parallel_fwdbwd_chunks": False,
            # A call that is sent in one piece is refused whole. The SDK sizes a custom loss's
            # pieces before it knows their weights, which can make them several times as large.
            "fwdbwd_max_chunk_bytes_count": service.bounds.size // 4,
            "fwdbwd_max_chunk_len": bodies.MOST_DATA,
            # Each holds a socket or two, and many systems let a process have only 1,024.
            "sample_max_concurrent_requests": 256,
        }

    @routes.post("/client/dynamic_config")
    async def dynamic_config() -> Json:
        return {"sample_cancel_enabled": True}

    @routes.get("/healthz")
    async def health() -> Json:
        return {"status": "ok"}

    @routes.post("/telemetry")
    async def drop_telemetry() -> Json:
        return {"status": "accepted"}

    @routes.get("/get_server_capabilities")
    async def capabilities() -> Json:
        model = {"model_name": base.name, "max_context_length": base.longest}
        return {"supported_models": [model | {"trainable": True, "sampleable": True}]}

    @routes.post("/create_session")
    async def create_session() -> Json:
        return {"session_id": sessions.open()}

    @routes.post("/session_heartbeat")
    async def heartbeat(session_id: Text) -> Json:
        with suppress(Missing):
            sessions.touch(session_id)
            return {"type": "session_heartbeat"}
        raise Gone("This session has ended.")

    @routes.post("/sessions/{session_id}/finish")
    async def finish(session_id: str) -> None:
        sessions.close(session_id)
        service.futures.abandon(f"{session_id}:")

    @routes.post("/get_info")
    async def get_info(model_id: Text) -> Json:
        rank = sessions.client(model_id).trainer.adapter.shape.rank
        arch = base.source.config.model_type
        model = {"arch": arch, "model_name": base.name, "tokenizer_id": base.source.name}
        lora = {"is_lora": True, "lora_rank": rank}
        return {"model_id": model_id, "model_name": base.name, "model_data": model} | lora

    @routes.get("/samplers/{sampler_id}")
    async def get_sampler(sampler_id: str) -> Json:
        path = sessions.sampler(sampler_id).path
        return {"sampler_id": sampler_id, "base_model": base.name, "model_path": path}

    return routes


def _work(service: Service) -> APIRouter:
    routes = APIRouter()
    for call in (
        service.create_model,
        service.load_weights,
        service.optim_step,
        service.save_weights,
        service.save_weights_for_sampler,
        service.save_weights_external,
        service.create_sampling_session,
        service.asample,
    ):
        routes.add_api_route(f"/{call.__name__}", call, methods=["POST"], response_model=None)

    @routes.post("/forward_backward")
    async def forward_backward(request: Request) -> Json:
        return await service.forward_backward(await request.body())

    @routes.post("/retrieve_future")
    async def retrieve_future(request_id: Text) -> Response:
        # As it stops, uvicorn cancels the polls, and would print a traceback for each.
        with suppress(asyncio.CancelledError):
            if reply := await service.futures.retrieve(request_id, _POLL_SECONDS):
                return Response(reply.body, media_type=reply.media_type)
        return _json(408, {"type": "try_again", "request_id": request_id, "queue_state": "active"})

    @routes.post("/cancel_future")
    async def cancel_future(request_id: Text) -> None:
        service.futures.cancel(request_id)

    return routes


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][1:])) or "The body"
        return _json(400, {"detail": shortened(f"{where}: {first['msg']}.")})
    if isinstance(error, HTTPException):
        unknown = f"covey serve does not have {request.method} {request.url.path}."
        detail = unknown if error.status_code in (404, 405) else error.detail
        return _json(error.status_code, {"detail": shortened(detail)})
    return _json(getattr(error, "status", 400), {"detail": shortened(str(error))})


def _json(status: int, content: Json) -> Response:
    """In ASCII, as a message may quote text that is not valid Unicode."""
    return Response(json.dumps(content), status, media_type="application/json")
