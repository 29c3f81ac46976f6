"""The tinker back end, through the real SDK, against `covey serve`."""

import asyncio
import gc
import json
import logging
import math
import shutil
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import covey
from covey import backends
from covey.cli import inputs
from covey.cli.commands import app
from covey.engine import microbatches
from covey.errors import InputError, RunError
from covey.models.lora import to_peft_keys
from covey.training import export
from tests import runs, serving, tiny
from tests.agent_functions import branching
from tests.contracts.harness import Offer, Subject, plain_scores
from tests.contracts.learner import LearnerContract, StartContract
from tests.contracts.sampler import SamplerContract
from tests.engines import flat, trace

pytestmark = pytest.mark.backends

TINKER = {"sampler": {"backend": "tinker"}, "learner": {"backend": "tinker"}}
LACKS = {"temperature", "truncation", "penalty", "merge", "all weights", "sgd", "entropy", "send"}
# With the usual eps, rounding decides the direction of a weight whose gradient is nearly 0.
SMOOTH = {"optimizer": {"lr": 0.01, "eps": 1e-3}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def url(tiny_model, saved):
    with serving.server(tiny_model(), saved, "limits.clients=200") as url, serving.aimed_at(url):
        yield url


@pytest.fixture(scope="module")
def offer(tiny_model, url):
    return Offer(tiny_model(), TINKER, lacks=LACKS)


@pytest.fixture
def train(tiny_model, tmp_path, url):
    def train(name, **settings):
        return runs.train(tiny_model(), tmp_path / name, **TINKER | SMOOTH | settings)

    return train


@pytest.fixture
def short_pauses(monkeypatch):
    """The SDK backs off for whole seconds."""
    hasty = vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 20)}
    for module in ("lib.internal_client_holder", "lib.api_future_impl"):
        monkeypatch.setattr(f"tinker.{module}.asyncio", SimpleNamespace(**hasty))


class Echo:
    def reset(self, example):
        return example.messages

    def step(self, reply):
        return covey.Step([{"role": "user", "content": reply[:2]}])


def weights(run):
    return flat(tensor for _, tensor in sorted(runs.trained_tensors(run).items()))


def tokens(run, step):
    return [line["tokens"] for line in runs.rollouts(run, step)]


def states_on(served):
    """By path, whether each state or export on a server is "kept" or "expiring"."""
    infos = (json.loads(file.read_text()) for file in served.glob("*/*/*/checkpoint.json"))
    return {info["path"]: "expiring" if info["expires"] else "kept" for info in infos}


def states_of(run):
    files = sorted(Path(run.path).glob("checkpoints/*/tinker.json"))
    return [json.loads(file.read_text())["path"] for file in files]


class TestContract(SamplerContract, LearnerContract):
    draws = 400


class TestStart(StartContract):
    pass


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": {"centering": 64}},
        {
            "algorithm": {"preset": "grpo", "minibatches": 2, "mismatch": "none"},
            "lora": {"targets": ["q_proj", "k_proj", "v_proj", "o_proj"]},
        },
        {
            "env": Echo,
            "rollout": {"max_turns": 2, "max_tokens": 5},
            "teachers": [{"base": True}],
            "algorithm": {"mismatch": "none"},
        },
        {"agent": branching, "rewards": [], "rollout": {"prompts": 2, "group_size": 2}},
    ],
    ids=["centering", "kl", "turns and a teacher", "an agent's branches"],
)
def test_a_run_is_the_built_in_run(train, settings, caplog):
    remote, local = train("remote", **settings), train("local", sampler={}, learner={}, **settings)
    assert not [line for line in caplog.records if line.name.startswith("tinker")]
    assert tokens(remote, 2) == tokens(local, 2)
    for found, expected in zip(remote.metrics, local.metrics, strict=True):
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)
    torch.testing.assert_close(weights(remote), weights(local), atol=1e-5, rtol=0)
    moved = [t for name, t in runs.trained_tensors(remote).items() if "lora_B" in name]
    assert flat(moved).abs().max() > 1e-2


def test_it_resumes_on_a_restarted_server_and_leaves_a_usable_folder(
    train, tiny_model, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG)
    settings = {"checkpoint": {"every": 1, "keep": 1}, "data": {"eval": runs.ROWS[:3]}}
    done = []
    for out, steps in [("whole", 4), ("broken", 1), ("broken", 4)]:
        served = tmp_path / f"served-{out}"
        # As a service may, this one scales adapters otherwise than the run's settings say.
        with serving.server(tiny_model(), served, "lora.alpha=12") as url, serving.aimed_at(url):
            done.append(train(out, steps=steps, **settings))
    whole, _, resumed = done
    torch.testing.assert_close(weights(resumed), weights(whole), atol=1e-6, rtol=0)
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3, 4]
    assert states_on(tmp_path / "served-whole") == dict.fromkeys(states_of(whole), "kept")

    export(*inputs.for_export(str(whole.path)), tmp_path / "merged")
    merged, asked = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), trace([0], [5, 6, 7])
    expected = plain_scores(whole.load()[0], asked)
    torch.testing.assert_close(plain_scores(merged, asked), expected, atol=1e-4, rtol=0)
    rewards = [{"name": runs.checksum, "in_process": True}]
    evaluation = covey.evaluate(whole.path, rewards=rewards, data={"eval": runs.ROWS[:3]})
    assert evaluation["reward"] == whole.metrics[-1]["eval/reward"]

    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(serving.KEY.encode() in file.read_bytes() for file in files)
    assert serving.KEY not in caplog.text


def test_faults_on_the_way_neither_repeat_nor_lose_a_gradient_or_a_step(train, url, short_pauses):
    settings = {"steps": 2, "algorithm": {"minibatches": 3}, "rollout": {"prompts": 2}}
    kinds, turns = ["drop", 429, "500 after", "twice", 500, "delay"], Counter()

    def fault(route, attempt):
        """Each request's first try gets the next kind of fault."""
        if not attempt and route != "finish":
            turns[route] += 1
            return kinds[(turns[route] - 1) % len(kinds)]

    expected = train("calm", **settings)
    with serving.proxy(url, fault) as (stormy, seen), serving.aimed_at(stormy):
        found = train("stormy", **settings)
    for route in ("forward_backward", "optim_step", "asample", "retrieve_future"):
        assert all(seen[route, kind] for kind in kinds), route
    # Adam would hide a gradient that came twice, but its norm does not.
    updates = [runs.lines(Path(run.path, "updates.jsonl")) for run in (found, expected)]
    for own, calm in zip(*updates, strict=True):
        assert own["grad_norm"] == pytest.approx(calm["grad_norm"], rel=1e-4)
    torch.testing.assert_close(weights(found), weights(expected), atol=1e-5, rtol=0)


def test_with_no_head_from_the_service_it_takes_a_second_pass(train, url):
    def ignore_the_head(route, body):
        if route != "asample":
            return body
        return json.dumps(json.loads(body) | {"topk_sample_logprobs": 0}).encode()

    expected = train("at-once", steps=1)
    with serving.proxy(url, rewrite=ignore_the_head) as (older, _), serving.aimed_at(older):
        found = train("second-pass", steps=1)
    [own], [direct] = found.metrics, expected.metrics
    assert own["head_gap/abs_mean"] <= own["head_gap/abs_max"] < 1e-4
    assert "head_gap/abs_max" not in direct
    assert own["centering/head_mass"] == pytest.approx(direct["centering/head_mass"], abs=1e-5)
    torch.testing.assert_close(weights(found), weights(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("refused", ["both", "while sampling", "cut silently"])
def test_it_goes_on_with_the_largest_head_that_the_service_allows(train, url, caplog, refused):
    def limit(route, body):
        """The server itself refuses a head of 9,999."""
        if route != "asample":
            return body
        fields = json.loads(body)
        for key in ("topk_sample_logprobs", "topk_prompt_logprobs"):
            most = 0 if refused == "while sampling" and "sample" in key else 20
            if fields.get(key, 0) > most:
                fields[key] = most if refused == "cut silently" else 9999
        return json.dumps(fields).encode()

    expected = train("small", steps=1, algorithm={"centering": 20})
    assert "at most" not in caplog.text
    with serving.proxy(url, rewrite=limit) as (limited, _), serving.aimed_at(limited):
        found = train("limited", steps=1, algorithm={"centering": 48})
    assert caplog.text.count("uses 20 in place of 48") == 1
    assert runs.record(found)["engine"]["top_logprobs"] == 20
    [own], [direct] = found.metrics, expected.metrics
    assert own["centering/head_mass"] == pytest.approx(direct["centering/head_mass"], abs=1e-5)
    assert own["grad_norm"] == pytest.approx(direct["grad_norm"], rel=1e-4)


def test_a_service_with_no_head_at_all_is_refused_at_the_start(train, url):
    def no_head(route, body):
        none = {"topk_sample_logprobs": 0, "topk_prompt_logprobs": 0}
        return json.dumps(json.loads(body) | none).encode() if route == "asample" else body

    with (
        serving.proxy(url, rewrite=no_head) as (older, _),
        serving.aimed_at(older),
        pytest.raises(InputError, match=r"algorithm\.centering=0"),
    ):
        train("run")


def test_a_sequence_too_large_for_one_request_is_sent_in_pieces(
    offer, tmp_path_factory, monkeypatch, caplog
):
    from tinker.lib.public_interfaces import training_client

    from covey.backends.tinker.connection import Connection

    sizes, estimate = [], training_client._estimate_datum_bytes_count_proto

    def measure(datum):
        sizes.append(estimate(datum))
        return sizes[-1]

    def loss(_, own):
        return own.logprobs.logsumexp(1).square().sum()  # It ties the pieces together.

    # With a prompt of just over half, the SDK's sparse form of the gradient is at its largest.
    long, short = trace([0, *range(3, 25)], range(10, 30)), trace([0], [5, 6])
    heads = (torch.arange(20)[:, None] + torch.arange(40)) % 56
    batch = [replace(long, targets=torch.cat([long.targets, heads], dim=1)), short]
    with ExitStack() as resources:
        subject = Subject(offer, resources, tmp_path_factory)
        subject.reset()
        monkeypatch.setattr(Connection, "max_request_bytes", 8000)
        monkeypatch.setattr(training_client, "_estimate_datum_bytes_count_proto", measure)
        expected = [plain_scores(subject.plain, sequence) for sequence in batch]
        for found in (subject.learner.logprobs(batch), subject.learner.backward(batch, loss)):
            for own, plain in zip(found, expected, strict=True):
                torch.testing.assert_close(own.logprobs, plain.detach(), atol=1e-4, rtol=0)
        sum(loss(0, SimpleNamespace(logprobs=plain)) for plain in expected).backward()
        gradient = flat(p.grad for p in subject.plain.parameters() if p.requires_grad)
        assert subject.learner.step(lr=1) == pytest.approx(float(gradient.norm()), rel=1e-4)
    assert 6000 < max(sizes) <= 8000
    assert "It is sent as 4" in caplog.text


def test_it_releases_the_states_of_pruned_checkpoints_and_no_others(tiny_model, tmp_path):
    def train(name, steps, **more):
        given = TINKER | {"steps": steps, "checkpoint": {"every": 1, "keep": 1}} | more
        return runs.train(tiny_model(), tmp_path / name, **given)

    served = tmp_path / "served"
    with serving.server(tiny_model(), served) as url, serving.aimed_at(url):
        with pytest.MonkeyPatch.context() as killed:
            killed.setattr("covey.backends.tinker.learner.TinkerLearner.close", lambda _: None)
            [needed] = states_of(first := train("run", 3))
        before = states_on(served)
        assert len(before) == 2  # One's checkpoint was pruned after the last save.

        shutil.copytree(first.path, tmp_path / "copy")
        others = states_of(train("copy", 5)) + states_of(
            train("branch", 2, start_from=str(first.path))
        )
        assert states_on(served) == before | dict.fromkeys(others, "kept")
        assert needed not in others

        kept = others + states_of(train("run", 5))
        assert states_on(served) == dict.fromkeys(before, "expiring") | dict.fromkeys(kept, "kept")


@pytest.mark.parametrize("successor", ["copy", "start_from"])
def test_a_run_that_takes_anothers_path_leaves_its_states_alone(
    train, saved, tmp_path, monkeypatch, successor
):
    if successor == "start_from":  # A new folder can get a deleted one's inode too.
        monkeypatch.setattr("covey.backends.tinker.states._digest", str)
    given = {"checkpoint": {"every": 1, "keep": 1}}
    needed = states_of(train("run", steps=1, **given))
    old = (tmp_path / "run").rename(tmp_path / "old")
    if successor == "copy":
        shutil.copytree(old, tmp_path / "run")
    else:
        given["start_from"] = str(old)
    train("run", steps=3, **given)
    assert [states_on(saved).get(path) for path in needed] == ["kept"]


def test_a_folder_that_is_moved_in_mid_run_keeps_its_states(train, saved, tmp_path):
    def move(metrics, _):
        if metrics["step"] == 3:
            (tmp_path / "run").rename(tmp_path / "moved")
            (tmp_path / "run" / "checkpoints").mkdir(parents=True)

    with pytest.raises(RunError):
        train("run", steps=4, checkpoint={"every": 1}, callbacks=[move])
    needed = states_of(SimpleNamespace(path=tmp_path / "moved"))
    assert needed and {states_on(saved).get(path) for path in needed} == {"kept"}


def test_a_variant_of_a_model_is_asked_for_by_its_whole_name(tiny_model, tmp_path, url):
    asked = set()

    def watch(route, body):
        if route == "create_model":
            asked.add(json.loads(body)["base_model"])
        return body

    name = f"{tiny_model()}:peft:262144"
    with serving.proxy(url, rewrite=watch) as (watched, _), serving.aimed_at(watched):
        runs.train(name, tmp_path / "run", steps=1, **TINKER)
        run = runs.train(name, tmp_path / "run", steps=2, **TINKER)
    assert asked == {name}
    assert weights(run).isfinite().all()
    run.load()
    export(*inputs.for_export(str(run.path)), tmp_path / "merged")


def test_a_run_whose_adapter_has_the_services_layers_can_be_used_here(tmp_path, monkeypatch):
    """The server exports as the service does: three adapters in place of one on `in_proj_qkv`."""
    from covey.serve.model import ClientAdapter

    def export_in_parts(adapter, folder, export=ClientAdapter.export):
        export(adapter, folder)
        tensors = load_file(file := folder / "adapter_model.safetensors")
        for key in [key for key in tensors if "in_proj_qkv" in key]:
            whole = tensors.pop(key)
            parts = whole.split([16, 16, 48]) if "lora_B" in key else [whole] * 3
            for letter, part in zip("qkv", parts, strict=True):
                tensors[key.replace("qkv", letter)] = part.clone()
        save_file(tensors, file)

    model = tiny.save(tmp_path / "model", "qwen3_5_text", **tiny.HYBRIDS["qwen3_5_text"])
    settings = SMOOTH | {"steps": 1, "data": {"eval": runs.ROWS[:3]}}
    local = runs.train(model, tmp_path / "local", **settings)
    monkeypatch.setattr(ClientAdapter, "export", export_in_parts)
    with serving.server(model, tmp_path / "served") as url, serving.aimed_at(url):
        run = runs.train(model, tmp_path / "run", **TINKER | settings)
    assert (Path(run.path) / "checkpoints" / "step-000001" / "adapter").is_dir()

    asked = trace([0], [5, 6, 7])
    expected = plain_scores(local.load()[0], asked)
    export(*inputs.for_export(str(run.path)), tmp_path / "merged")
    for found in (run.load()[0], AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(plain_scores(found, asked), expected, atol=1e-3, rtol=0)
    start = plain_scores(AutoModelForCausalLM.from_pretrained(model), asked)
    assert (start - expected).abs().max() > 0.02
    rewards = [{"name": runs.checksum, "in_process": True}]
    evaluation = covey.evaluate(run.path, rewards=rewards, data={"eval": runs.ROWS[:3]})
    assert evaluation["reward"] == run.metrics[-1]["eval/reward"]


def test_an_export_that_cannot_be_converted_costs_no_checkpoint(
    train, saved, tmp_path, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        patch.setattr(
            "covey.serve.model.lora.to_peft_keys",
            lambda tensors, keys=to_peft_keys: {
                key.replace("o_proj", "mystery"): tensor for key, tensor in keys(tensors).items()
            },
        )
        with pytest.raises(RunError, match=r"no layer \S+mystery"):
            train("run", steps=1)
    assert "can be resumed, but has no copy" in caplog.text
    [state] = states_of(SimpleNamespace(path=tmp_path / "run"))
    assert states_on(saved)[state] == "kept"
    assert not (tmp_path / "run" / "model").exists()


def test_a_service_that_stops_sampling_ends_the_run_with_its_last_step_saved(train, url):
    steps = []

    def refuse(route, attempt):
        return 429 if steps and route == "asample" else None

    with serving.proxy(url, refuse) as (failing, _), serving.aimed_at(failing):
        hasty = {"backend": "tinker", "timeout": 5}
        with pytest.raises(RunError, match=r"sampler\.timeout"):
            train("run", sampler=hasty, callbacks=[lambda metrics, _: steps.append(metrics)])
    resumed = train("run", callbacks=[lambda metrics, _: steps.append(metrics)])
    assert [line["step"] for line in steps] == [line["step"] for line in resumed.metrics] == [1, 2]


def test_a_service_that_never_answers(train, url):
    with (
        serving.proxy(url, lambda *_: 500) as (dead, _),
        serving.aimed_at(dead),
        pytest.raises(RunError, match="does not answer"),
    ):
        train("run", learner={"backend": "tinker", "timeout": 1})


def test_a_wrong_key_or_model_is_the_users_input(train, url, tiny_model, tmp_path):
    for key in ("tml-not-the-key", "not-the-key"):
        with (
            serving.aimed_at(url, key),
            pytest.raises(InputError, match="TINKER_API_KEY") as raised,
        ):
            train("run")
        assert "not-the-key" not in str(raised.value)
    other = shutil.copytree(tiny_model(), tmp_path / "other")
    with pytest.raises(InputError, match="This server has"):
        runs.train(str(other), tmp_path / "run", **TINKER)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sampler.backend", "builtin"),
        ("sampler.precision", "int8"),
        ("learner.workers", 2),
        ("learner.address", "auto"),
        ("lora.alpha", 8),
        ("lora.targets", ["q_proj"]),
    ],
)
def test_a_setting_that_it_cannot_honour_is_named(offer, key, value):
    section, name = key.split(".")
    with ExitStack() as resources, pytest.raises(InputError, match=f"^{key}: Tinker"):
        backends.start(offer.needs(**{section: {name: value}}), resources)


def test_a_loss_that_raises_or_is_not_finite_leaves_the_learner_usable(offer, tmp_path_factory):
    with ExitStack() as resources:
        learner, batch = Subject(offer, resources, tmp_path_factory).learner, [trace([0], [5, 6])]
        with pytest.raises(ZeroDivisionError):
            learner.backward(batch, lambda *_: 1 / 0)
        before = learner.logprobs(batch)[0].logprobs
        for factor in (1, math.nan):
            learner.backward(batch, lambda _, own, factor=factor: own.logprobs.sum() * factor)
        assert math.isnan(learner.step(lr=1))
        assert learner.step(lr=1) == 0
        assert torch.equal(learner.logprobs(batch)[0].logprobs, before)


def test_an_overflow_on_the_service_costs_only_its_own_update(offer, tmp_path_factory, monkeypatch):
    def overflowing(*arguments, score=microbatches.chunk_logprobs):
        return [replace(own, logprobs=own.logprobs * math.nan) for own in score(*arguments)]

    def update():
        learner.backward([trace([0], [5, 6])], lambda _, own: own.logprobs.square().sum())
        return learner.step(lr=1)

    with ExitStack() as resources:
        learner = Subject(offer, resources, tmp_path_factory).learner
        with monkeypatch.context() as patch:
            patch.setattr(microbatches, "chunk_logprobs", overflowing)
            assert math.isnan(update())
        assert 0 < update() < math.inf


def test_it_needs_no_weights_here_and_says_once_what_the_service_refuses(
    tiny_model, tmp_path, caplog
):
    ignored = shutil.ignore_patterns("*.safetensors")
    bare = str(shutil.copytree(tiny_model(), tmp_path / "bare", ignore=ignored))
    settings = (f"aliases={bare}", "limits.tokens=64")
    with serving.server(tiny_model(), tmp_path / "served", *settings) as url, serving.aimed_at(url):
        run = runs.train(bare, tmp_path / "run", steps=1, **TINKER)
        with pytest.raises(RunError, match="could not sample: max_tokens is 100"):
            runs.train(bare, tmp_path / "long", rollout={"max_tokens": 100}, **TINKER)
    assert weights(run).isfinite().all()
    gc.collect()
    assert not [line for line in caplog.records if line.levelno >= logging.ERROR]


def test_sampling_runs_ahead_of_learning(train):
    settings = {"rollout": {"max_staleness": 1}, "algorithm": {"mismatch": "none"}}
    train("run", steps=2, **settings)
    run = train("run", steps=4, **settings)
    assert [{line["version"] for line in runs.rollouts(run, step)} for step in (2, 4)] == [{0}, {2}]


def test_check_tries_a_setup_on_the_service(tiny_model, tmp_path, url):
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in runs.ROWS))
    small = [f"model={tiny_model()}", f"data.train={data}", "data.eval=null", f"out={tmp_path}/run"]
    small += ["rollout.prompts=2", "rollout.group_size=3", "rollout.max_tokens=6"]
    result = CliRunner().invoke(app, ["check", "gsm8k-tinker", *small])
    assert url in result.output, result.output
    assert isinstance(result.exception, SystemExit | None)


def test_both_arms_of_the_recipe_see_the_same_batches(tiny_model, tmp_path, url):
    small = {
        "model": tiny_model(),
        "steps": 2,
        "rewards": [{"name": runs.checksum, "in_process": True}],
        "data": {"train": runs.ROWS},
        "rollout": {"prompts": 2, "group_size": 3, "max_tokens": 6},
    }
    on = covey.train("gsm8k-tinker", out=tmp_path / "on", **small)
    control = {"centering": 0, "log_centering": 128}
    off = covey.train("gsm8k-tinker", out=tmp_path / "off", algorithm=control, **small)
    for step in (1, 2):
        ids = [[line["example_id"] for line in runs.rollouts(run, step)] for run in (on, off)]
        assert ids[0] == ids[1] and len(set(ids[0])) == 2
    assert [runs.record(run)["algorithm"]["centering"] for run in (on, off)] == [128, 0]
    assert all(line["centering/head_mass"] > 0.99 for line in on.metrics + off.metrics)
