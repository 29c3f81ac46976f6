"""Runs on a real Ray, which covey starts on this machine."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from covey.backends.ray import cluster
from covey.errors import RunError
from tests import runs
from tests.backends.distributed import support
from tests.backends.distributed.support import assert_same_update, saved, train

pytestmark = pytest.mark.backends

TWO = {"backend": "ray", "workers": 2}


def connections():
    """The owner of each TCP connection of this process and its children, by its addresses."""
    return {(each.laddr, each.raddr): process for each, process in support.sockets()}


def assert_private(earlier):
    """What the real processes were started with, and where they have connected since `earlier`."""
    [raylet] = support.started("raylet/raylet")
    seen = raylet.environ()
    assert Path(seen["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
    assert seen["RAY_USAGE_STATS_ENABLED"] == seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    new = {ends: process for ends, process in connections().items() if ends not in earlier}
    assert new
    for (local, remote), process in new.items():
        assert local.ip.removeprefix("::ffff:") in ("127.0.0.1", "::1"), (remote, process.cmdline())


def test_two_learners_and_two_samplers_match_one_process_even_if_one_dies(
    tiny_model, tmp_path, caplog, monkeypatch
):
    """Two steps are undisturbed. A replica is killed in the third, as its first group is graded."""
    doomed = []

    def checksum(completion):
        if doomed:
            doomed.pop().kill()
        return runs.checksum(completion)

    def after_step(metrics, _):
        if metrics["step"] == 2:
            assert_private(earlier)
            assert len(support.started("ray::LearnerRank")) == 2
            doomed.append(support.started("ray::SamplerReplica")[0])

    model, out, alone = tiny_model(), tmp_path / "ray", tmp_path / "alone"
    start = support.starting_weights(model, tmp_path / "start")
    expected, handler = train(model, alone, steps=4), signal.getsignal(signal.SIGTERM)
    case = {"steps": 4, "rewards": [{"name": checksum, "in_process": True}]}
    # On some CPUs, importing bitsandbytes asks the hub for a kernel. That is not Ray's doing.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    earlier = connections()  # Other tests, and the ranks that they share, leave some open.
    with support.leaving_nothing():
        found = train(model, out, case, sampler=TWO, learner=TWO, callbacks=[after_step])
    for step in (2, 4):
        assert_same_update(saved(out, step), saved(alone, step), start)
    support.assert_same_rollouts(found, expected, range(1, 5))
    assert "Replicas left to do its work: 1." in caplog.text
    assert signal.getsignal(signal.SIGTERM) == handler


def test_ranks_that_split_the_experts_match_one_process_with_a_replica(tiny_model, tmp_path):
    """The replica takes all the weights in pieces, and evaluates. FSDP2 then resumes the run."""
    case = {"lora": {"rank": 0}, "algorithm": {"router_replay": True}}
    on_ray = support.settings(support.layout(2, ep=2), {"sampler": {"backend": "ray"}})
    model, layouts = tiny_model("qwen3_moe", **support.EXPERTS), [on_ray, support.layout(2, "fsdp")]
    support.assert_like_one_process(model, tmp_path, case, layouts)


def test_on_a_joined_cluster_a_dead_rank_stops_the_run_which_then_resumes(
    tiny_model, tmp_path, caplog
):
    """The ranks sample too. The cluster outlives the run, and none of its actors do."""
    model, out, ranks = tiny_model(), tmp_path / "ray", []

    def kill_one(*_):
        ranks.extend(support.started("ray::LearnerRank"))
        ranks[0].kill()

    with cluster.local(actors=2) as address:
        learner = TWO | {"address": address}
        train(model, out, steps=1)
        with pytest.raises(RunError, match="ask for 3 CPUs, and the Ray cluster has 2"):
            train(model, out, steps=3, learner=learner | {"workers": 3, "timeout": 0.1})
        assert "Waiting until enough are free" in caplog.text
        with pytest.raises(RunError, match=r"Learner rank \d died.*resumes"):
            train(model, out, steps=3, learner=learner, callbacks=[kill_one])
        support.wait_until(lambda: all(map(support.is_gone, ranks)))
        assert support.started("raylet/raylet")
    train(model, out, steps=3)
    train(model, tmp_path / "alone", steps=3)
    assert_same_update(saved(out, 3), saved(tmp_path / "alone", 3), saved(out, 1))


def test_ray_ignores_slurms_signals_and_ends_with_a_driver_that_is_killed(tiny_model, tmp_path):
    settings = [f"model={tiny_model()}", f"out={tmp_path}/run", "data.train=arithmetic"]
    settings += ["rewards=number", "steps=9999", "rollout.max_tokens=4", "learner.backend=ray"]
    metrics = tmp_path / "run" / "metrics.jsonl"

    def steps():
        assert driver.poll() is None
        return metrics.read_text().count("\n") if metrics.exists() else 0

    with subprocess.Popen([sys.executable, "-m", "covey", "train", *settings]) as driver:
        try:
            support.wait_until(steps)
            [head] = support.started("covey.backends.ray.cluster", driver.pid)
            [raylet] = support.started("raylet/raylet", driver.pid)
            home, before = Path(raylet.environ()["HOME"]), steps()
            for process in (head, *head.children(recursive=True)):
                process.terminate()
            support.wait_until(lambda: steps() > before + 20)
            everyone = psutil.Process(driver.pid).children(recursive=True)
        finally:
            driver.kill()
    support.wait_until(lambda: all(map(support.is_gone, everyone)))
    assert not home.exists()
