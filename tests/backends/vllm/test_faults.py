"""Servers that fail, lie, restart or hold other weights. No run may learn anything else for it."""

import asyncio
import math
import threading
import time
from dataclasses import replace
from itertools import count

import pytest
import torch
from peft import LoraConfig, get_peft_model

from covey.backends import replicas
from covey.backends.vllm import pool
from covey.backends.vllm.client import ServerTimeout, VllmClient
from covey.errors import InputError, RunError
from tests import runs, tiny
from tests.backends.vllm.stand_in import Failure, StandIn, Timeout
from tests.backends.vllm.test_launch import until

pytestmark = pytest.mark.backends

SMALL = {"prompts": 2, "group_size": 2, "max_tokens": 4}

NOWHERE = {"backend": "vllm", "urls": ["http://127.0.0.1:9"]}


def train(model, out, *servers, sampler=None, **settings):
    remote = {"backend": "vllm", "urls": [server.url for server in servers]} | (sampler or {})
    return runs.train(model, out, sampler=remote, **{"rollout": SMALL} | settings)


def is_rollout(body):
    return "stop_token_ids" in body


def assert_same(run, expected):
    assert all(line["gap/abs_max"] < 1e-3 for line in run.metrics)
    torch.testing.assert_close(runs.trained_tensors(run), runs.trained_tensors(expected))


@pytest.fixture
def server(tiny_model):
    with StandIn(tiny_model()) as started:
        yield started


@pytest.fixture(scope="module")
def undisturbed(tiny_model, tmp_path_factory):
    """By `lora.rank`."""
    with StandIn(tiny_model()) as own:
        return {
            rank: train(tiny_model(), tmp_path_factory.mktemp("run"), own, lora={"rank": rank})
            for rank in (4, 0)
        }


def cut_short(reply, choice):
    for values in (choice["token_ids"], *choice["logprobs"].values()):
        values.pop()
    reply["usage"]["completion_tokens"] -= 1


def fail(error):
    raise error


CORRUPTIONS = [
    cut_short,
    lambda reply, choice: choice.update(finish_reason="abort"),
    lambda reply, choice: reply.update(model="covey-0000-0-v0"),
    lambda reply, choice: reply.update(choices=[]),
    lambda reply, choice: reply.clear(),
    lambda reply, choice: choice["prompt_token_ids"].pop(),
    lambda reply, choice: choice.update(token_ids=None),
    lambda reply, choice: choice["token_ids"].__setitem__(0, 56),
    lambda reply, choice: choice["logprobs"]["token_logprobs"].pop(),
    lambda reply, choice: choice["logprobs"]["token_logprobs"].__setitem__(0, math.nan),
    lambda reply, choice: choice["logprobs"]["token_logprobs"].__setitem__(0, None),
    lambda reply, choice: choice["logprobs"]["token_logprobs"].__setitem__(0, 2.5),
    lambda reply, choice: choice["logprobs"]["token_logprobs"].__setitem__(0, -9999.0),
    lambda reply, choice: choice["logprobs"]["top_logprobs"].__setitem__(0, {"token_id:3": -1.0}),
    lambda reply, choice: choice["logprobs"]["top_logprobs"].pop(),
    lambda reply, choice: fail(Failure(503, "busy")),
    lambda reply, choice: fail(Failure(429, "too many")),
    lambda reply, choice: fail(Timeout()),
]


def test_no_bad_reply_is_trained_on(server, undisturbed, tmp_path):
    left, tries = list(CORRUPTIONS), {}

    def spoil_each_three_times(body, reply):
        if is_rollout(body) and next(tries.setdefault(body["seed"], count())) < 3 and left:
            left.pop()(reply, reply["choices"][0])

    server.tamper = spoil_each_three_times
    run = train(server.folder, tmp_path, server)
    assert not left
    assert sum(line["vllm/retries"] for line in run.metrics) == len(CORRUPTIONS)
    assert_same(run, undisturbed[4])


def test_a_server_that_hangs_is_asked_again(server, undisturbed, tmp_path):
    calls, released = count(), threading.Event()
    server.tamper = lambda body, _: is_rollout(body) and not next(calls) and released.wait(600)
    try:
        run = train(server.folder, tmp_path, server, sampler={"timeout": 3})
    finally:
        released.set()
    assert run.metrics[0]["vllm/retries"] >= 1
    assert_same(run, undisturbed[4])


@pytest.mark.parametrize("log_stats", [True, False])
def test_a_slow_reply_is_waited_for_while_the_server_computes(tiny_model, log_stats):
    def computes_for_three_time_outs(body, reply):
        for _ in range(30):
            time.sleep(0.05)
            server.tokens += 1

    with StandIn(tiny_model(), log_stats=log_stats) as server:
        server.tamper = computes_for_three_time_outs
        reply = VllmClient(server.url, 0.5).complete(
            {"model": server.folder, "prompt": [0], "max_tokens": 1}
        )
        if log_stats:
            assert b"token_ids" in asyncio.run(reply)
        else:
            with pytest.raises(ServerTimeout, match="--disable-log-stats"):
                asyncio.run(reply)


def test_retries_are_bounded_and_back_off(server, tmp_path, monkeypatch):
    delays, sleep = [], pool.asyncio.sleep
    monkeypatch.setattr(pool.asyncio, "sleep", lambda s: delays.append(s) or sleep(0))
    monkeypatch.setattr(pool, "FIRST_DELAY", 1)
    server.tamper = lambda body, reply: is_rollout(body) and reply.clear()
    one = {"rollout": SMALL | {"prompts": 1, "group_size": 1}, "teachers": [{"base": True}]}
    with pytest.raises(RunError, match=f"failed 6 times, last at {server.url}: .* malformed"):
        train(server.folder, tmp_path, server, **one)
    assert list(filter(None, delays))[:5] == [1, 2, 4, 8, 16]


def test_a_dead_servers_work_is_done_elsewhere(server, undisturbed, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(replicas, "AFFINITY_SLACK", 0)
    with StandIn(server.folder) as doomed:
        doomed.tamper = lambda body, reply: is_rollout(body) and doomed.stop()
        run = train(server.folder, tmp_path, server, doomed)
    assert [line["vllm/servers"] for line in run.metrics] == [1, 1]
    assert run.metrics[0]["vllm/retries"] >= 1
    assert caplog.text.count(f"{doomed.url} has failed") == 1
    assert_same(run, undisturbed[4])


def test_a_server_that_is_down_at_the_start_is_only_a_warning(server, tmp_path, caplog):
    with StandIn(server.folder) as dead:
        pass
    assert train(server.folder, tmp_path, dead, server, steps=1).metrics[0]["vllm/servers"] == 1
    assert f"{dead.url} has failed" in caplog.text
    with pytest.raises(InputError, match=f"(?s)No vLLM server answers.*{dead.url}: Connect"):
        train(server.folder, tmp_path / "alone", dead)


def test_a_server_that_joins_later_and_ignores_adapters_gets_no_work(server, tmp_path, caplog):
    with StandIn(server.folder, lora_target_modules=("q_proj",)) as late:
        late.stop()

        def join(metrics, groups):
            if metrics["step"] == 1:
                late.start()
                until(lambda: "does not apply it to" in caplog.text)

        late.tamper = lambda body, reply: is_rollout(body) and rollouts.append(body)
        rollouts = []
        run = train(server.folder, tmp_path, server, late, steps=3, callbacks=[join])
    assert not rollouts and run.metrics[-1]["vllm/servers"] == 1


def test_an_adapter_that_only_changes_the_rounding_does_not_pass_the_probe(server, tmp_path):
    def round_differently(body, reply):
        if body["model"] != server.folder and body.get("logprobs"):
            for row in reply["choices"][0]["logprobs"]["top_logprobs"]:
                row.update({token: value - 0.02 for token, value in row.items()})

    server.flags = replace(server.flags, lora_target_modules=("q_proj",))
    server.tamper = round_differently
    with pytest.raises(InputError, match=r"does not apply it to self_attn\.k_proj"):
        train(server.folder, tmp_path, server)


def test_a_server_that_restarts_between_steps_is_probed_again(server, tmp_path):
    def restart(metrics, groups):
        server.adapters, server.flags = {}, replace(server.flags, lora_target_modules=("q_proj",))

    with pytest.raises(RunError, match=r"does not apply it to self_attn\.k_proj"):
        train(server.folder, tmp_path, server, callbacks=[restart])


@pytest.mark.parametrize(("rank", "versions"), [(4, False), (0, False), (0, True)])
def test_a_server_that_restarts_unseen_gets_the_weights_again(
    server, undisturbed, tmp_path, rank, versions
):
    server.flags = replace(server.flags, weight_versions=versions)

    def restart_after_the_first_step(metrics, groups):
        if metrics["step"] == 1:
            answer, first = server.answer, threading.Lock()

            def forgetful(path, body):
                with first:
                    if path == "/v1/completions" and server.answer is forgetful:
                        server.model = tiny.model()
                        server.adapters, server.label, server.answer = {}, "default", answer
                return answer(path, body)

            server.answer = forgetful

    given = {"lora": {"rank": rank}, "callbacks": [restart_after_the_first_step]}
    run = train(server.folder, tmp_path, server, **given)
    assert run.metrics[1]["vllm/retries"] >= 1
    assert_same(run, undisturbed[rank])
    if versions:  # Only a sync asks which weights it has.
        assert server.asked.count("/weight_info") == server.asked.count("/v1/models")


def test_when_all_have_died_the_run_stops_and_resumes(server, undisturbed, tmp_path):
    with pytest.raises(RunError, match="No vLLM server works any more"):
        train(server.folder, tmp_path, server, callbacks=[lambda *_: server.stop()])
    server.start()
    assert_same(train(server.folder, tmp_path, server), undisturbed[4])


def test_a_run_after_one_that_replaced_the_weights_puts_them_back(server, undisturbed, tmp_path):
    train(server.folder, tmp_path / "all", server, lora={"rank": 0})
    server.running.clear()  # As a run that is killed during a sync leaves it.
    server.asked.clear()
    assert_same(train(server.folder, tmp_path / "lora", server), undisturbed[4])
    assert server.asked.count("/collective_rpc") == 1
    with pytest.raises(InputError, match=r"teachers\[0\].url: .* that a training run gave it"):
        runs.train(server.folder, tmp_path / "taught", teachers=[{"url": server.url}])


def stirred(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    return model


@pytest.mark.parametrize("why", ["merge", "sync", "adapters", "another model", "from Python"])
def test_weights_that_an_adapter_cannot_carry_go_in_full(server, tmp_path, why):
    model, given = server.folder, {}
    if why == "merge":
        given = {"lora": {"merge": True}}
    elif why == "sync":
        given = {"sampler": {"sync": "merged"}}
    elif why == "adapters":
        adapted = get_peft_model(tiny.model(), LoraConfig(r=2, target_modules="all-linear"))
        stirred(adapted).save_pretrained(tmp_path / "adapter")
        given = {"adapters": [str(tmp_path / "adapter")]}
    elif why == "another model":
        stirred(tiny.model()).save_pretrained(model := str(tmp_path / "other"))
        tiny.tokenizer().save_pretrained(model)
    else:
        model, given = stirred(tiny.model()), {"tokenizer": tiny.tokenizer()}

    train(model, tmp_path / "run", server, **given)
    reloads = server.asked.count("/collective_rpc")
    server.stop()
    server.start()
    run = train(model, tmp_path / "run", server, steps=3, **given)

    assert [line["gap/abs_max"] < 1e-3 for line in run.metrics] == [True] * 3
    assert reloads > 1 if why in ("merge", "sync") else reloads == 1


def test_a_server_of_another_shape_is_refused(tiny_model, tmp_path):
    with StandIn(tiny_model(hidden_size=64)) as wider:
        with pytest.raises(InputError, match=r"cannot load the weights.* same shape"):
            train(tiny_model(), tmp_path, wider)
        assert wider.running.is_set()
    # This one takes the weights without complaint, and keeps a layer of its own.
    deeper = StandIn(tiny_model(num_hidden_layers=8))
    with deeper, pytest.raises(InputError, match="does not compute the model"):
        train(tiny_model(), tmp_path, deeper, lora={"rank": 0})


@pytest.mark.parametrize(
    ("lacking", "named"),
    [
        ({"processed_logprobs": False}, "--logprobs-mode processed_logprobs: "),
        ({"lora_updating": False}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1: "),
        ({"max_model_len": 17}, r"--max-model-len \d+: "),
        ({"lora_target_modules": ("q_proj", "v_proj")}, "not apply it to self_attn.k_proj, "),
        ({"api_key": "sesame"}, "VLLM_API_KEY"),
    ],
)
def test_one_wrongly_started_server_stops_the_start(server, tmp_path, lacking, named):
    given = {"rollout": SMALL | {"max_tokens": 20}}
    with StandIn(server.folder, **lacking) as wrong, pytest.raises(InputError, match=named):
        train(server.folder, tmp_path / "run", server, wrong, **given)
    assert not server.adapters


def test_an_adapter_needs_no_development_mode_and_a_key_is_sent(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    with StandIn(tiny_model(), development_mode=False, api_key="sesame") as plain:
        urls = {"urls": [f"{plain.url}/v1/"]}
        run = train(tiny_model(), tmp_path, sampler=urls, algorithm={"preset": "grpo"})
    assert run.metrics[1]["gap/abs_max"] < 1e-3
    assert runs.record(run)["algorithm"]["mismatch"]["name"] == "tis"


def test_a_teacher_spreads_over_servers_and_outlives_one(server, tiny_model, tmp_path, caplog):
    def taught(out, url):
        return runs.train(server.folder, tmp_path / out, teachers=[{"url": url}])

    with StandIn(tiny_model(num_hidden_layers=8)) as alone, StandIn(alone.folder) as doomed:
        expected = taught("alone", alone.url)
        # Longer prompts than those of the checks at start-up.
        doomed.tamper = lambda body, reply: len(body["prompt"]) > 2 and doomed.stop()
        run = taught("both", [doomed.url, alone.url])
        assert f"{doomed.url} has failed" in caplog.text
        with pytest.raises(InputError, match="all of its servers with one model"):
            taught("mixed", [alone.url, server.url])
    torch.testing.assert_close(runs.trained_tensors(run), runs.trained_tensors(expected))


def test_a_teachers_server_is_never_overwritten(server, tmp_path):
    with pytest.raises(InputError, match="is a teacher too"):
        train(server.folder, tmp_path, server, lora={"rank": 0}, teachers=[{"url": server.url}])
    assert server.label == "default"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": {"backend": "vllm"}}, "needs sampler.urls, or sampler.launch"),
        ({"sampler": {"backend": "vllm", "urls": ["node1:8000"]}}, "no server's address"),
        ({"sampler": NOWHERE | {"sleep": True}, "rollout": {"max_staleness": 1}}, "take turns"),
        ({"sampler": NOWHERE, "algorithm": {"router_replay": True}}, "no mixture of experts"),
        ({"sampler": NOWHERE, "rollout": {"temperature": 0.001}}, "rollout.temperature"),
        ({"sampler": NOWHERE, "rollout": {"temperature": 2.5}}, "0.01 to 2, not at 2.5"),
    ],
)
def test_settings_that_cannot_work_are_refused(tiny_model, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        runs.train(tiny_model(), tmp_path, **settings)
