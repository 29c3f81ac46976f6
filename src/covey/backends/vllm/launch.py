"""`sampler.launch`: start servers, wait for them, restart them after a crash, and stop them."""

import asyncio
import logging
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from covey.backends.distributed import network
from covey.backends.vllm import guard
from covey.backends.vllm.server import Server, address
from covey.config.sections import SamplerSettings
from covey.errors import InputError, RunError
from covey.run.credentials import redact

_EAGER = "--enforce-eager"
_OF_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+")
"""With these set, a server would try to join the learner's ranks."""
_HOST_FLAG = re.compile(r"--host\b")
_PORT_FLAG = re.compile(r"--port\b")
_SEVERAL_NODES = re.compile(r"--nnodes|--data.parallel.address|backend[= ]+ray\b")
_EXCEPTION = re.compile(r"(?!.*WARNING).*\wError: ")
_TAIL = 12


def commands(settings: SamplerSettings, model: str) -> dict[str, str]:
    """By the address where it will answer, each server's command."""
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
        url: _filled(
            _with_host(command, url), index=index, port=address(url).port or 80, model=model
        )
        for index, url in enumerate(urls)
    }


class Process:
    """One launched server."""

    def __init__(
        self, command: str, server: Server, switches: Mapping[str, str], logs: Path, timeout: float
    ) -> None:
        self._command = command
        self._server = server
        inherited = {key: v for key, v in os.environ.items() if not _OF_TORCHRUN.fullmatch(key)}
        self._environment = {"VLLM_NO_USAGE_STATS": "1", **switches, **inherited}
        # vLLM's own processes talk on the machine's public address unless told otherwise.
        chosen = "VLLM_HOST_IP" in inherited or "VLLM_HOST_IP" in command
        if network.is_loopback(server.address.host) and not (
            chosen or _SEVERAL_NODES.search(command)
        ):
            self._environment |= {"VLLM_HOST_IP": network.LOOPBACK, **network.LOOPBACK_COLLECTIVES}
        self._log = logs / f"{socket.gethostname()}-{server.address.port}.log"
        self._log_start = 0
        self._timeout = timeout
        self._guard: subprocess.Popen[bytes] | None = None
        self._starts = 0
        self._was_up = False
        self._failure: Exception | None = None

    async def ensure(self, *, stuck: bool) -> None:
        """Returns once it has come up. With `stuck`, it is restarted even if it is running."""
        if self._failure:
            raise self._failure
        if self._is_running() and not stuck:
            return
        if not self._starts and await self._server.healthy():
            raise InputError(
                f"sampler.launch: a server answers at {self._server.name} already. Stop it, "
                "choose another port, or name it in sampler.urls and drop sampler.launch."
            )
        while True:
            await asyncio.to_thread(self.stop)
            self._start()
            if await self._comes_up():
                self._was_up = True
                return
            if self._starts > 1:
                self._failure = (RunError if self._was_up else InputError)(self._obituary())
                raise self._failure

    def stop(self) -> None:
        if (process := self._guard) is None:
            return
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(2 * guard.GRACE)
        with suppress(ProcessLookupError, PermissionError):  # In case the guard itself was killed.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        self._guard = None

    def _is_running(self) -> bool:
        return self._guard is not None and self._guard.poll() is None

    def _start(self) -> None:
        command = self._command
        if self._starts:
            # Most crashes that a second try can avoid come from compiled or captured graphs.
            command += f" {_EAGER}" * (_EAGER not in command)
            logging.getLogger("covey").warning(
                "Restarting %s in eager mode. Its log is %s.", self._server.name, self._log
            )
        self._starts += 1
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            self._guard = subprocess.Popen(
                # -P keeps this package's modules from shadowing others.
                [sys.executable, "-P", guard.__file__, str(os.getpid()), command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
            )

    async def _comes_up(self) -> bool:
        deadline = time.monotonic() + self._timeout
        while self._is_running() and time.monotonic() < deadline:
            if await self._server.healthy():
                return True
            await asyncio.sleep(0.2)
        return False

    def _obituary(self) -> str:
        what = "ended before it answered"
        if self._is_running():
            what = f"did not answer within sampler.timeout, {self._timeout:g} seconds"
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            lines = log.read().decode(errors="replace").splitlines()
        # vLLM ends with a traceback of its own, whose last line says to look further up.
        cause = [line for line in lines[:-_TAIL] if _EXCEPTION.match(line)][:1]
        shown = [*cause, *["..."] * len(cause), *lines[-_TAIL:]]
        tail = "".join(f"\n  {redact(line)[:400]}" for line in shown)
        return (
            f"sampler.launch: the server for {self._server.name} {what}, in eager mode too. "
            f"From {self._log}:{tail}"
        )


def _with_host(command: str, url: str) -> str:
    """Add `--host` for a server on loopback, since vLLM's default is every interface."""
    host = address(url).host
    if _HOST_FLAG.search(command) or not network.is_loopback(host):
        return command
    flag = f"--host {network.LOOPBACK if host == 'localhost' else shlex.quote(host)}"
    if _PORT_FLAG.search(command):  # Beside the port, since a pipe or a comment may follow.
        return _PORT_FLAG.sub(f"{flag} --port", command)
    # A command that takes the port in some other way is not vLLM's, and may not know the flag.
    return command if "{port}" in command else f"{command} {flag}"


def _filled(command: str, **values: object) -> str:
    """Not `str.format`: a command may hold JSON, or the shell's own braces."""
    field = re.compile(rf"(?<!\$)\{{({'|'.join(values)})\}}")
    return field.sub(lambda found: shlex.quote(str(values[found[1]])), command)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:  # All at once, so that they differ.
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [own.getsockname()[1] for own in sockets]
