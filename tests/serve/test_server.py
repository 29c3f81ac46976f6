"""`covey serve` as a user starts it, and a plain SDK script against it."""

import ast
import re
import runpy
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import pytest
from typer.testing import CliRunner

from covey.cli.commands import app
from covey.config.serve import read
from tests import serving

pytestmark = pytest.mark.backends

EXAMPLE = Path(__file__).parents[2] / "examples" / "tinker" / "top_k_loss.py"


def test_the_example_learns_with_the_key_that_it_prints(tiny_model, tmp_path, monkeypatch, capsys):
    import tinker

    nodes = list(ast.walk(ast.parse(EXAMPLE.read_text())))
    imported = {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported == {"argparse", "collections.abc", "tinker", "torch"}

    monkeypatch.delenv("COVEY_API_KEY", raising=False)
    command = [sys.executable, "-m", "covey", "serve", tiny_model(), "--port", "0", "device=cpu"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as server, ExitStack() as clean_up:
        try:
            printed = "".join(server.stdout.readline() for _ in range(3))
            url, key = re.findall(r"export TINKER_\w+=(.+)", printed)
            assert url.startswith("http://127.0.0.1:")
            arguments = [str(EXAMPLE), tiny_model(), "--steps", "12", "--lr", "0.02"]
            monkeypatch.setattr(sys, "argv", arguments)
            with serving.aimed_at(url, key):
                runpy.run_path(str(EXAMPLE), run_name="__main__")
                # Ctrl-C comes while a client is waiting.
                service = tinker.ServiceClient()
                creating = service.create_sampling_client(base_model=tiny_model())
                sampler = creating.result(serving.WAIT)
                long = tinker.SamplingParams(max_tokens=250, stop=[])
                waiting = sampler.sample(tinker.ModelInput.from_ints([0]), 4096, long)
                clean_up.callback(service.holder.close)
                clean_up.callback(waiting.future().cancel)
                time.sleep(1)
        finally:
            server.send_signal(signal.SIGINT)
            later = "".join(server.communicate(timeout=serving.WAIT))
    assert server.returncode == 0, later
    assert key not in later and "Traceback" not in later, later
    rewards = list(map(float, re.findall(r"step \d+: reward (.+)", capsys.readouterr().out)))
    assert len(rewards) == 12
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3


@pytest.mark.parametrize(
    ("arguments", "key", "message"),
    [
        (["limits.client=3"], "", "Did you mean 'limits.clients'"),
        (["limits.clients=0"], "", "limits.clients=0: Input should be greater than 0"),
        (["port=1"], "", "write --port 1"),
        (["device"], "", "expected key=value"),
        (["aliases=[a,b"], "", "expected a comma or ]"),
        (["--port", "0"], "hunter2", "COVEY_API_KEY must be tml-"),
        (["--port", "0"], "tml-hunter2\n", "no space or line break"),
    ],
)
def test_bad_input(arguments, key, message):
    result = CliRunner().invoke(app, ["serve", "model", *arguments], env={"COVEY_API_KEY": key})
    assert result.exit_code == 2
    assert message in " ".join(result.output.split()) and "hunter2" not in result.output


def test_values_are_written_as_for_any_other_command():
    for text in ("a/b,c", "[a/b, c]", '["a/b", "c"]'):
        assert read("model", [f"aliases={text}"]).aliases == ["a/b", "c"]
    given = read("model", ["aliases=a/b", 'device="cpu"', "out=007", "limits.tokens=null"])
    assert (given.aliases, given.device, given.out) == (["a/b"], "cpu", "007")


def test_a_port_in_use(served):
    result = CliRunner().invoke(app, ["serve", "model", "--port", served.url.rpartition(":")[2]])
    assert result.exit_code == 2 and "Cannot listen" in result.output
