"""Connect the driver to a Ray cluster: the user's, or a private one that is started for this run.

This is the only place where covey starts Ray, and it does so in a child process, the head. In the
driver, `ray.init` would change the process group and the signal handlers, and a private home folder
would move the user's files.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from covey.backends.distributed.workers import worker_environment
from covey.errors import InputError, RunError
from covey.runtime import signals
from covey.runtime.plugins import import_path
from covey.runtime.processes import ChildProcess, python_command

_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""No reports to Ray's makers, and no address but loopback."""

_SECONDS_TO_ANSWER = 10
# Ray adds some 80 characters, and the path of a socket may have 103.
_LONGEST_TEMPORARY_FOLDER = 8


@contextmanager
def connected(address: str | None, actors: int) -> Iterator[bool]:
    """Connect to Ray, and yield whether the cluster was started for this run.

    A connection that the user has made already is used, and left open.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield False
        return
    # As Ray would, but here: left to Ray, "local" would start a cluster without the safeguards.
    if address in (None, "", "auto"):
        address = os.environ.get("RAY_ADDRESS") or address
    address = address or "local"
    with ExitStack() as stack:
        if started_here := address == "local":
            address = stack.enter_context(local(actors))
        elif address != "auto" and "://" not in address:
            _require_answer(address)
        stack.enter_context(_connection(address))
        yield started_here


@contextmanager
def local(actors: int) -> Iterator[str]:
    """Start Ray on this machine and yield its address. Ray ends with the block or this process."""
    _choose_token()
    # Under `uv run`, Ray would copy the working directory and build an environment for it.
    with _environment(_PRIVATE | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}), ExitStack() as stack:
        variables = worker_environment(actors)
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER
        home = tempfile.mkdtemp(prefix="ray-", dir=None if short else "/tmp")
        command = python_command(__name__, "_run_head", home, actors)
        head = ChildProcess(command, grace=0, scratch=home, stdout=subprocess.PIPE, env=variables)
        assert head.process.stdout is not None
        output = stack.enter_context(head.process.stdout)
        stack.callback(head.stop)
        line = output.readline().decode().strip() or "! Its process ended."
        if line.startswith("!"):
            raise RunError(f"Ray did not start on this machine.{line[1:]}")
        yield line


def _run_head(home: str, actors: int) -> None:
    """In the head: start Ray, print its address or "!" and an error, and wait to be killed."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)  # Ray's processes inherit this.
    report = os.dup(1)
    os.dup2(2, 1)
    try:
        line = _start_privately(Path(home), actors)
    except Exception as error:
        line = f"! {' '.join(str(error).split()) or repr(error)}"
    with suppress(OSError):
        os.write(report, f"{line}\n".encode())
    while True:  # Also after an error: the watchdog finds Ray's processes through this one.
        signal.pause()


def _start_privately(home: Path, actors: int) -> str:
    """Start a Ray that contacts nothing beyond this machine, and return its address."""
    cache = os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", str(Path(cache, "huggingface")))
    # Without this file in its home, Ray asks the clouds' metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    path = os.pathsep.join(filter(None, import_path()))
    os.environ.update(_PRIVATE, HOME=str(home), PYTHONPATH=path)
    import ray

    context = ray.init(
        address="local",
        num_cpus=actors,
        include_dashboard=False,
        log_to_driver=False,
        logging_level="error",
        _temp_dir=str(home),
    )
    return str(context.address_info["gcs_address"])


@contextmanager
def _connection(address: str) -> Iterator[None]:
    """Join the cluster at `address` for the length of the block, and keep our SIGTERM handler."""
    import ray
    from ray._private import ray_constants as constants

    # Ray reads this once, as it is imported, and a process may use several clusters in turn.
    constants.ENABLE_RAY_CLUSTER = constants.env_bool(
        constants.ENABLE_RAY_CLUSTERS_ENV_VAR, not constants.IS_WINDOWS_OR_OSX
    )
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level="error")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise RunError(f"learner.address: cannot join Ray at {address}. {error}") from None
    finally:
        with suppress(ValueError, TypeError):  # Not the main thread, or not Python's handler.
            signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        ray.shutdown()


def _require_answer(address: str) -> None:
    """Raise if nothing listens at the address. Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdigit() and int(port) < 2**16):
        raise InputError(f"learner.address: write {address!r} as host:port, or use auto.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_ANSWER).close()
    except OSError as error:
        raise RunError(
            f"learner.address: nothing answers at {address} ({error}). Start the cluster, or "
            "leave the address out for one on this machine."
        ) from None


def _choose_token() -> None:
    """Put an authentication token in the environment, since the head has another home folder.

    The token stays there, because Ray keeps the first token that a process has used.
    """
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        if (users_token := Path.home() / ".ray" / "auth_token").is_file():
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(users_token)
        else:
            os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
