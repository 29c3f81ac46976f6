"""The process that holds a local Ray for one run. This is the only place where covey starts Ray.

In the driver itself, `ray.init` would change the process group and the signal handlers, and a
private home would move the user's files.
"""

import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from covey.backends.distributed.processes import DRIVERS_SIGNALS
from covey.runtime.plugins import import_path

PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""No reports to Ray's makers, and no address but loopback."""

# Ray adds some 80 characters, and the path of a socket may have 103.
_LONGEST_TEMPORARY_FOLDER = 8


def main(actors: str) -> NoReturn:
    """Start Ray and print its address. When the driver closes our input or dies, remove it all."""
    signal.pthread_sigmask(signal.SIG_BLOCK, DRIVERS_SIGNALS)  # Ray's processes inherit this.
    report = os.dup(1)
    os.dup2(2, 1)
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER
    home = Path(tempfile.mkdtemp(prefix="ray-", dir=None if short else "/tmp"))
    try:
        os.write(report, f"{start_privately(home, int(actors))}\n".encode())
        sys.stdin.read()
    except BrokenPipeError:
        pass
    except Exception as error:
        with suppress(OSError):
            os.write(report, f"! {' '.join(str(error).split()) or repr(error)}\n".encode())
    finally:
        _kill_descendants()
        shutil.rmtree(home, ignore_errors=True)
        os._exit(0)


def start_privately(home: Path, actors: int) -> str:
    """Start a Ray that contacts nothing beyond this machine, and return its address."""
    cache = os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", str(Path(cache, "huggingface")))
    # Without this file in its home, Ray asks the clouds' metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    path = os.pathsep.join(filter(None, import_path()))
    os.environ.update(PRIVATE, HOME=str(home), PYTHONPATH=path)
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


def _kill_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=5)
