import subprocess
import sys
from contextlib import ExitStack
from multiprocessing import Pipe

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
