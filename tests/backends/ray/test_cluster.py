"""Starting and joining Ray, with a stand-in for it: no real Ray may run unless these hold."""

import json
import os
import socket
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest

from covey.backends.ray import cluster
from covey.config.settings import Settings
from covey.errors import InputError, RunError
from covey.training.plan import sampler_precision
from tests.backends.distributed import support

STAND_IN = """
import json, os, pathlib, types

home = pathlib.Path.home()
at_import = {**os.environ, "bootstrap": (home / "ray_bootstrap_config.yaml").read_text()}

def init(**options):
    if "FAIL" in os.environ:
        raise OSError("no\\nroom")
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps([at_import, options]))
    return types.SimpleNamespace(address_info={"gcs_address": "stand-in"})
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "stand-in")
    for name in ("HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)


def test_the_safeguards_are_in_force_before_ray_is_imported(stand_in, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
    before = dict(os.environ)
    with cluster.local(actors=3) as address:
        assert address == "stand-in"
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    seen, options = json.loads((tmp_path / "seen.json").read_text())
    assert seen["bootstrap"] == "{}"
    assert seen["RAY_USAGE_STATS_ENABLED"] == seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert seen["HF_HOME"] == str(tmp_path / ".cache" / "huggingface")
    assert (options["address"], options["include_dashboard"]) == ("local", False)
    assert seen["HOME"] != str(tmp_path) and not Path(seen["HOME"]).exists()
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("given", "variable", "joined"),
    [
        (None, "", "stand-in"),
        ("auto", "local", "stand-in"),
        ("auto", "", "auto"),
        (None, "auto", "auto"),
    ],
)
def test_the_driver_never_lets_ray_start_a_cluster(stand_in, monkeypatch, given, variable, joined):
    seen = []
    monkeypatch.setattr(cluster, "_connection", lambda address: nullcontext(seen.append(address)))
    monkeypatch.setenv("RAY_ADDRESS", variable)
    with cluster.connected(given, 1) as own:
        assert (seen, own) == ([joined], joined == "stand-in")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_does_not_hold_up_the_end_of_a_run(stand_in):
    with ExitStack() as resources:
        with cluster.local(1):
            child = support.fork(resources)
        assert not support.is_gone(child)


def test_the_driver_needs_none_of_the_clusters_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    settings = Settings(model="any", device="cuda", learner={"backend": "ray"})
    assert sampler_precision(settings) == "same"


def test_a_ray_that_does_not_start_is_explained(stand_in, monkeypatch):
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(RunError, match=r"did not start on this machine. no room"), cluster.local(1):
        pass


def test_a_wrong_address_is_refused_at_once():
    with pytest.raises(InputError, match="host:port"), cluster.connected("6379", 1):
        pass
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(RunError, match="nothing answers"), cluster.connected(address, 1):
            pass
