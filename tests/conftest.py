import gc
import os
import signal
from functools import cache

import pytest

from covey.runtime.garbage import no_garbage_collection

# Tiny models gain nothing from threads, and lose much when the machine is busy.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# No test may reach a service, whatever the shell has set.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_TRACKING_URI="http://127.0.0.1:9",
    TINKER_TELEMETRY="0",
    TINKER_BASE_URL="http://127.0.0.1:9",
    RAY_USAGE_STATS_ENABLED="0",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spare the garbage collector its walks over all the imported libraries, now and later."""
    with no_garbage_collection():
        collected = yield
        gc.freeze()
    return collected


@pytest.fixture(scope="session", autouse=True)
def hear_ctrl_c():
    """A job in a shell's background starts with Ctrl-C ignored, and so would its children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(family, **config)` is the folder of a tiny random model and its tokenizer."""
    from tests import tiny

    @cache
    def folder(family="llama", **overrides):
        return tiny.save(tmp_path_factory.mktemp(family), family, **overrides)

    return folder
