import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from covey.engine import threads
from covey.runtime import machine


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("3:cpu,cpuacct:/gone", {"cpu,cpuacct/cpu.cfs_quota_us": "200000"}, 2),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 16),
    ],
)
def test_the_usable_cpus_follow_the_quota(tmp_path, monkeypatch, membership, files, cpus):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: set(range(16)))
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000"}
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.usable_cpus(tmp_path) == cpus


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_threads_follow_the_usable_cpus_unless_the_user_chose(monkeypatch, four_threads):
    monkeypatch.setattr(machine, "usable_cpus", lambda: 3)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert threads.fit_to_cpus() == 4
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert threads.fit_to_cpus() == torch.get_num_threads() == 3


@pytest.mark.parametrize(("others", "crowded"), [(0, False), (4, False), (5, True)])
def test_the_cpus_are_crowded_when_others_leave_too_few(monkeypatch, four_threads, others, crowded):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: set(range(8)))
    clock = iter(range(9))
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    used = iter([10, 10 + others])
    monkeypatch.setattr(threads, "_seconds_used_by_others", lambda cpus: next(used))
    assert next(threads._crowding(threading.Event())) == crowded


@pytest.mark.skipif(not threads._gnu_openmp(), reason="PyTorch uses another OpenMP")
def test_a_sleeping_team_has_more_threads_than_cpus_and_ends_when_released():
    def ids():
        return {thread.id for thread in psutil.Process().threads()}

    def eventually(condition):
        return any(condition() or time.sleep(0.01) for _ in range(3000))

    before = ids()
    with threads.sleeping_team(threads._gnu_openmp()):
        assert eventually(lambda: len(ids() - before) > len(machine.allowed_cpus()))
        team = ids() - before
    assert eventually(lambda: not team & ids())
