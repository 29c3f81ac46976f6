"""Episodes on real OpenEnv servers, whose packages `make test-backends` puts in .venv-openenv."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import covey
from covey.images import text_of
from covey.types import Example
from tests import runs
from tests.envs import test_images
from tests.envs.playing import AGENT, Script, play, player
from tests.envs.test_trl import call, said

pytestmark = pytest.mark.backends
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def url():
    variables = {
        "PYTHONPATH": str(HERE.parents[1] / ".venv-openenv"),
        "FASTMCP_CHECK_FOR_UPDATES": "off",
        "FASTMCP_LOG_LEVEL": "CRITICAL",
    }
    command = [sys.executable, "-P", HERE / "openenv_servers.py"]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def test_a_reply_is_the_action_of_a_server_that_takes_text(url):
    rows = {"prompt": "Rules", "seed": 5}, {"level": 1}
    first, _, second, twin = play(Script("ab", "cde"), *rows, env=f"{url}/say/", size=2)
    assert said(first) == ["Rules\n\nseed 5", "ab", "ab", "cde"]
    assert [(turn.reward, turn.done) for turn in first.turns] == [(2, False), (3, True)]
    assert first.env_info == {"text": "cde", "solution": None, "turn": 2}
    assert said(second) == said(twin) and said(second)[0] not in ("seed 5", "seed None")


def test_several_fields_are_shown_as_json_unless_some_are_chosen(url):
    def opening(**options):
        env = {"name": f"{url}/say", "options": options}
        [episode] = play("a", {"seed": 1, "solution": 0}, env=env)
        return episode.failure or said(episode)[0]

    assert json.loads(opening()) == {"text": "seed 1", "solution": 0}
    assert opening(observation="text", action="message") == "seed 1"
    assert "it has text, solution" in opening(observation=["txt"])
    assert "Did you mean 'message'" in opening(action="mesage")


def test_a_structured_action_is_a_tool_and_a_bad_one_is_told(url):
    script = Script(call("step", x="far", z=1), call("step", x=1), call("step", x=2, y=30))
    [episode] = play(script, env=f"{url}/move", template=AGENT)
    [tool] = (each["function"] for each in episode.tools)
    assert (tool["name"], tool["description"]) == ("step", "Move on the board.")
    assert list(tool["parameters"]["properties"]) == ["x", "y"]
    error, result = (each["content"] for each in episode.messages if each["role"] == "tool")
    assert "x: Input should be a valid integer" in error and "z: Extra" in error
    assert result == "at 1 0"
    assert [turn.reward for turn in episode.turns] == [0, 6, 7] and episode.turns[-1].done


def test_listed_tools_earn_rewards_and_end_the_episode(url):
    add = call("add", amount=4)
    script = Script(call("add", amount="many"), add, add * 3)
    for episode in play(script, env=f"{url}/till", size=3, template=AGENT):
        [tool] = (each["function"] for each in episode.tools)
        assert (tool["name"], tool["parameters"]["required"]) == ("add", ["amount"])
        assert said(episode)[0] == "Q" and said(episode)[2].startswith("Error: ")
        assert said(episode)[4] == "4"  # Each episode has its own total.
        assert [turn.reward for turn in episode.turns] == [0, 0.5, 1] and episode.turns[-1].done
    [episode] = play("No tool.", env=f"{url}/till")
    assert (len(episode.turns), episode.turns[0].done, episode.failure) == (1, True, None)


@pytest.mark.parametrize("path", ["one", "two"])
def test_episodes_queue_for_a_full_server_for_longer_than_the_time_limit(url, path):
    episodes = play("a", {"pause": 0.1}, env=f"{url}/{path}", size=24, env_timeout=2)
    assert [(each.failure, each.env_reward) for each in episodes] == [(None, 2)] * 24


def test_a_server_that_others_keep_full_times_out(url):
    from websockets.sync.client import connect

    with connect(f"{url.replace('http', 'ws')}/one/ws", proxy=None) as other:
        other.send(json.dumps({"type": "reset"}))
        other.recv()
        episodes = play("a", env=f"{url}/one", size=20, env_timeout=1.5)
    assert {each.failure.partition(":")[0] for each in episodes} == {
        "waiting for a session timed out"
    }


def test_a_fault_on_the_server_fails_only_its_episode(url):
    rows = {"fault": "raise"}, {"fault": "observation"}, {"pause": 4}, {"pause": 0}
    raised, invalid, slow, sound = play("a", *rows, env=f"{url}/say", env_timeout=2)
    assert raised.failure == "step failed on the server: it fell over"
    assert "step failed on the server" in invalid.failure and "text:" in invalid.failure
    assert slow.failure.startswith("step timed out")
    assert (sound.failure, sound.env_reward) == (None, 2)
    [dropped] = play(Script("a", "drop"), env=f"{url}/say")
    assert "dropped the connection" in dropped.failure and dropped.env_reward == 1


def test_an_action_that_a_validator_rejects_is_told(url):
    [episode] = play(Script(call("step", x=-1), "Sorry."), env=f"{url}/move", template=AGENT)
    assert episode.failure is None and said(episode)[2].startswith("Error: bad action.")


def test_a_reset_that_is_done_fails_its_episode(url):
    [episode] = play("a", {"fault": "done"}, env=f"{url}/say")
    assert episode.failure.startswith("reset ended the episode") and not episode.turns


def test_episodes_wait_for_the_session_of_a_call_that_timed_out(url):
    rows = {"pause": 5}, {"pause": 0}, {"pause": 0}
    slow, *others = play("a", *rows, env=f"{url}/one", env_timeout=1.5)
    assert slow.failure.startswith("step timed out")
    assert [each.failure for each in others] == [None, None]


def test_an_address_with_no_server_is_named_without_its_credentials():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        [episode] = play("a", env=f"http://ada:pw@{address}?token=abc")
    assert episode.failure.startswith(f"no OpenEnv server answers: http://{address}: ")
    assert "pw" not in episode.failure and "abc" not in episode.failure


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ("ftp://ada:hunter-22@127.0.0.1", "http://host:port"),
        ("http://ada:hunter-22/x@127.0.0.1", "percent-encode"),
        ("http://", "http://host:port"),
        ({"name": "http://127.0.0.1", "options": {"header": {}}}, "Did you mean 'headers'"),
    ],
)
def test_a_bad_url_or_option_is_refused(env, cause):
    with pytest.raises(covey.InputError, match=cause) as caught:
        player(env=env)
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("place", ["url", "headers"])
def test_a_run_uses_credentials_and_never_stores_them(url, place, tiny_model, tmp_path, caplog):
    caplog.set_level("INFO")
    env = {"name": f"{url}/private", "options": {"headers": {"Authorization": "Bearer hunter-22"}}}
    if place == "url":
        env = f"{url}/private".replace("://", "://ada:hunter-22@")
    assert "HTTP 403" in play("a", env=f"{url}/private")[0].failure
    for steps in (1, 2):
        run = runs.train(tiny_model(), tmp_path, env=env, rewards=[], steps=steps)
    for line in runs.rollouts(run, 2):
        replies = [each["content"] for each in line["messages"] if each["role"] == "assistant"]
        assert line["reward"] == sum(map(len, replies)) and len(replies) == 2
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"hunter-22" in each for each in [*stored, caplog.text.encode()])


def test_a_run_follows_a_server_that_has_moved_only_if_told_to(url, tiny_model, tmp_path):
    runs.train(tiny_model(), tmp_path, env=f"{url}/say", steps=1)
    with pytest.raises(covey.InputError, match=r"(?s)env\.name.*accept_changes"):
        runs.train(tiny_model(), tmp_path, env=f"{url}/two")
    run = runs.train(tiny_model(), tmp_path, env=f"{url}/two", accept_changes=True)
    assert [line["failed"] for line in run.metrics] == [0, 0]


def test_images_go_to_the_server_and_come_back_in_observations_and_results(url):
    row = Example("1", [], columns={"image": test_images.A})
    [episode], _, _ = test_images.play(call("look"), "done", rows=[row], env=f"{url}/viewer")
    opening, _, result, _ = (text_of(each["content"], "@") for each in episode.messages)
    assert (opening, result) == ('{"text": \n@\n, "solution": 1}', "Here\n\n@")
    assert test_images.seen(episode) == [test_images.A] * 2
