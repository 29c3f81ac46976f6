"""`sampler.launch`: start a vLLM server, wait for it, restart it after a crash, and stop it."""

import asyncio
import logging
import os
import re
import shlex
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from covey.backends.distributed import network
from covey.backends.vllm.client import VllmClient, parse_url
from covey.config.sections import SamplerSettings
from covey.errors import InputError, RunError
from covey.models.source import ModelSource
from covey.runtime.credentials import redact
from covey.runtime.hosts import is_loopback
from covey.runtime.processes import ChildProcess

DEV_MODE = "VLLM_SERVER_DEV_MODE"
LORA_UPDATING = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

_EAGER = "--enforce-eager"
_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+")
"""torchrun's variables, with which a server would try to join the learner's ranks."""
_HOST_FLAG = re.compile(r"--host\b")
_PORT_FLAG = re.compile(r"--port\b")
_MULTI_NODE = re.compile(r"--nnodes|--data.parallel.address|backend[= ]+ray\b")
_DATA_PARALLEL = re.compile(r"(?<!\S)(--data.parallel.size|-dp)[= ]")
_API_SERVERS = re.compile(r"(?<!\S)(--api.server.count|-asc)[= ]")
_SECONDS_TO_START = 3600
"""A `sampler.timeout` that suits a reply may be too short to fetch and compile a model."""
_EXCEPTION = re.compile(r"(?!.*WARNING).*\wError: ")
_LOG_TAIL_LINES = 12
_SHUTDOWN_GRACE = 10
"""Seconds between SIGTERM and SIGKILL."""
_REPORT_STATUS = '/bin/sh -c "$0"; echo "The command ended with status $?."'


class ServerProcess:
    """A server that covey launches, with `variables` in its environment and a log in `logs`."""

    def __init__(
        self,
        command: str,
        server: VllmClient,
        variables: Mapping[str, str],
        logs: Path,
        timeout: float,
    ) -> None:
        self._command = _with_one_api_server(command) if LORA_UPDATING in variables else command
        self._server = server
        inherited = {key: os.environ[key] for key in os.environ if not _TORCHRUN.fullmatch(key)}
        self._environment = {"VLLM_NO_USAGE_STATS": "1", **variables, **inherited}
        # vLLM's workers talk on the machine's public address unless told otherwise.
        chosen = "VLLM_HOST_IP" in inherited or "VLLM_HOST_IP" in command
        one_machine = is_loopback(server.address.host) and not _MULTI_NODE.search(command)
        if one_machine and not chosen:
            self._environment |= {"VLLM_HOST_IP": network.LOOPBACK, **network.LOOPBACK_COLLECTIVES}
        self._log = logs / f"{socket.gethostname()}-{server.address.port}.log"
        self._log_start = 0
        self._timeout = max(timeout, _SECONDS_TO_START)
        self._child: ChildProcess | None = None
        self._starts = 0
        self._was_up = False
        self._failure: Exception | None = None

    async def ensure_running(self, *, restart: bool) -> None:
        """Start the server if it is not running, or if `restart` is set. Wait until it answers."""
        if self._failure:
            raise self._failure
        if self._is_running() and not restart:
            return
        if not self._starts and await self._server.healthy():
            raise InputError(
                f"sampler.launch: a server answers at {self._server.name} already. Stop it, "
                "choose another port, or name it in sampler.urls and drop sampler.launch."
            )
        while True:
            await asyncio.to_thread(self.stop)
            self._start()
            if await self._wait_until_healthy():
                self._was_up = True
                return
            # Eager mode is slower for the whole run, and is no cure for a slow download.
            if self._starts > 1 or self._is_running():
                error_type = RunError if self._was_up else InputError
                self._failure = error_type(self._crash_message())
                raise self._failure

    def stop(self) -> None:
        if self._child:
            self._child.stop()
        self._child = None

    def _is_running(self) -> bool:
        return self._child is not None and self._child.is_running()

    def _start(self) -> None:
        command = self._command
        if self._starts:
            # Most crashes that a second try can avoid come from compiled or captured graphs.
            if _EAGER not in command:
                command += f" {_EAGER}"
            logging.getLogger("covey").warning(
                "Restarting %s in eager mode. Its log is %s.", self._server.name, self._log
            )
        self._starts += 1
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            shell = ["/bin/sh", "-c", _REPORT_STATUS, command]
            self._child = ChildProcess(
                shell, _SHUTDOWN_GRACE, stdout=log, stderr=log, env=self._environment
            )

    async def _wait_until_healthy(self) -> bool:
        deadline = time.monotonic() + self._timeout
        while self._is_running() and time.monotonic() < deadline:
            if await self._server.healthy():
                return True
            await asyncio.sleep(0.2)
        return False

    def _crash_message(self) -> str:
        """Say that the server did not start, with the cause and the last lines from its log."""
        what = "ended before it answered, in eager mode too"
        if self._is_running():
            what = f"did not answer in {self._timeout:g} seconds. For more, raise sampler.timeout"
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            lines = log.read().decode(errors="replace").splitlines()
        # vLLM ends with a second traceback, whose last line says to look further up.
        shown = lines[-_LOG_TAIL_LINES:]
        if cause := next(filter(_EXCEPTION.match, lines[:-_LOG_TAIL_LINES]), None):
            shown = [cause, "...", *shown]
        tail = "".join(f"\n  {redact(line)[:400]}" for line in shown)
        return f"sampler.launch: the server for {self._server.name} {what}. From {self._log}:{tail}"


def commands(settings: SamplerSettings, model: str) -> dict[str, str]:
    """Expand `sampler.launch` into one command for each server, by the server's URL."""
    command, urls = str(settings.launch).strip(), settings.urls
    if os.name != "posix":
        raise InputError("sampler.launch needs Linux or macOS. Start a server; set sampler.urls.")
    if "{port}" not in command:
        fixed = re.search(r"--port[= ]+(\d+)", command)
        if max(len(urls), settings.workers) > 1 and (fixed or urls):
            raise InputError("sampler.launch: several servers need a port each. Write it {port}.")
        if fixed:
            urls = urls or [f"http://127.0.0.1:{fixed[1]}"]
        elif not urls:
            command += " --port {port}"
    urls = urls or [f"http://127.0.0.1:{port}" for port in _free_ports(settings.workers)]
    return {
        url: _fill_fields(
            _with_host(command, url), index=index, port=parse_url(url).port or 80, model=model
        )
        for index, url in enumerate(urls)
    }


def with_revision(command: str, source: ModelSource) -> str:
    """Add the model's hub commit to a command that gives vLLM the model and no revision."""
    if not source.commit or "--revision" in command:
        return command
    model = rf"(\bserve +|--model[= ]+)(['\"]?)(\{{model\}}|{re.escape(source.name)})\2(?!\S)"
    flag = f" --revision {shlex.quote(source.commit)}"
    return re.sub(model, lambda found: found[0] + flag, command, count=1)


def _with_one_api_server(command: str) -> str:
    """Add `--api-server-count 1`, without which a data-parallel server takes no new adapters."""
    if _API_SERVERS.search(command):
        return command
    return _DATA_PARALLEL.sub(r"--api-server-count 1 \g<0>", command, count=1)


def _with_host(command: str, url: str) -> str:
    """Add `--host` for a server on loopback, since vLLM's default is every interface."""
    host = parse_url(url).host
    if _HOST_FLAG.search(command) or not is_loopback(host):
        return command
    flag = f"--host {network.LOOPBACK if host == 'localhost' else shlex.quote(host)}"
    if _PORT_FLAG.search(command):  # Beside the port, since a pipe or a comment may follow.
        return _PORT_FLAG.sub(f"{flag} --port", command)
    # A command that takes the port in some other way is not vLLM's, and may not know the flag.
    return command if "{port}" in command else f"{command} {flag}"


def _fill_fields(command: str, **values: object) -> str:
    """Fill in `{name}` fields. `str.format` would fail on JSON, and on the shell's braces."""
    field = re.compile(rf"(?<!\$)\{{({'|'.join(values)})\}}")
    return field.sub(lambda found: shlex.quote(str(values[found[1]])), command)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:  # All at once, so that they differ.
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
