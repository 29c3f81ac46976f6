import subprocess
import sys
from contextlib import ExitStack
from multiprocessing import Pipe

import psutil
import pytest

from covey.runtime import processes, rpc
from tests.backends.distributed import support


def test_a_path_object_on_the_import_path_does_not_break_a_worker(tmp_path, monkeypatch):
    (tmp_path / "greeter.py").write_text("def main(word): print(word)")
    monkeypatch.setattr(sys, "path", [tmp_path, str(tmp_path), *sys.path])
    assert (
        subprocess.check_output(processes.python_command("greeter", "main", "hello"), text=True)
        == "hello\n"
    )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_cannot_keep_a_worker_alive_after_its_driver(monkeypatch):
    # Its threads would hold the socket too, and those of a driver that is killed do not.
    monkeypatch.setattr(rpc.SocketWorker, "_read", lambda self: None)
    ours, theirs = Pipe()
    with theirs, ExitStack() as resources:
        resources.callback(rpc.SocketWorker("rank", ours).close)
        child = support.fork(resources)
        ours.close()
        with pytest.raises(EOFError):
            theirs.recv_bytes()
        assert not support.is_gone(child)


STARTS_ANOTHER = """
import subprocess, sys, time
print(subprocess.Popen(["sleep", "900"], start_new_session={leaves_group}).pid, flush=True)
time.sleep(900)
"""


@pytest.mark.parametrize("grace", [None, 1])
def test_a_child_and_what_it_started_end_with_a_parent_that_is_killed(grace, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    child = [sys.executable, "-c", STARTS_ANOTHER.format(leaves_group=grace is not None)]
    program = (
        "import time; from covey.runtime.processes import ChildProcess; "
        f"child = ChildProcess({child!r}, {grace}, {str(scratch)!r}); print(0, flush=True); "
        "time.sleep(900)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        try:
            grandchild = psutil.Process(max(int(parent.stdout.readline()) for _ in range(2)))
            everyone = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    assert grandchild in everyone
    support.wait_until(lambda: all(map(support.is_gone, everyone)))
    assert scratch.exists() == (grace is None)
