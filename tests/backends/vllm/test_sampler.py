"""One contract for the stand-in and for a real vLLM.

COVEY_VLLM_PYTHON is an interpreter that has vLLM, which then serves a tiny model in float32.
COVEY_VLLM_URL is a server of any small model, with every flag in docs/vllm.md and development mode.
It must see this machine's temporary folder, and the tests replace its weights for a while.
"""

import asyncio
import json
import os
import shlex
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

from covey import backends
from covey.backends.spec import BackendSpec
from covey.backends.vllm import completions, launch, publisher, requirements
from covey.backends.vllm.client import VllmClient
from covey.backends.vllm.teacher import VllmTeacher
from covey.config.sections import SamplerSettings
from covey.config.settings import Settings
from covey.errors import InputError
from covey.models.source import inspect_model
from covey.types import NO_TOKEN, Request, Sampling, Weights
from tests import runs
from tests.agent_functions import branching
from tests.backends.vllm.stand_in import StandIn
from tests.backends.vllm.test_completions import assert_read_alike
from tests.contracts.harness import Offer
from tests.contracts.sampler import SamplerContract
from tests.engines import plain_logprobs, sample, trace

PYTHON, URL = os.environ.get("COVEY_VLLM_PYTHON"), os.environ.get("COVEY_VLLM_URL")
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "vocab_size": 64}
"""vLLM's attention takes only some sizes of head."""
REAL = pytest.param("real", marks=pytest.mark.vllm)
ALL_FLAGS = (
    "--logprobs-mode processed_logprobs --generation-config vllm --max-logprobs 64 "
    "--enable-lora --max-lora-rank 8"
)
SWITCHES = {launch.DEV_MODE: "1", launch.LORA_UPDATING: "1"}


@contextmanager
def launched(folder, logs, options, **switches):
    command = (
        f"{shlex.quote(PYTHON)} -m vllm.entrypoints.openai.api_server --model {{model}} "
        f"--dtype float32 --enforce-eager --max-num-seqs 64 {options}"
    )
    [(url, command)] = launch.commands(SamplerSettings(launch=command), folder).items()
    switches |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_KVCACHE_SPACE": "1", "HF_HUB_OFFLINE": "1"}
    process = launch.ServerProcess(command, VllmClient(url, 60), switches, logs, timeout=1200)
    try:
        asyncio.run(process.ensure_running(restart=False))
        yield url
    finally:
        process.stop()


def call(url, path, body=None):
    method = "GET" if path in ("/v1/models", "/weight_info", "/is_sleeping") else "POST"
    key = {"Authorization": f"Bearer {os.environ.get('VLLM_API_KEY', 'none')}"}
    reply = httpx.request(method, url + path, json=body, headers=key, timeout=600, trust_env=False)
    return reply.raise_for_status().json()


@pytest.fixture(scope="module", params=["stand-in", REAL])
def running(request, tiny_model, tmp_path_factory):
    folder, tolerance, lr = tiny_model(**SIZES), 1e-3, 0.01
    with ExitStack() as resources:
        if request.param == "stand-in":
            url = resources.enter_context(StandIn(folder)).url
        elif URL:
            url, folder, tolerance, lr = URL, call(URL, "/v1/models")["data"][0]["root"], 0.5, 1e-3
        else:
            logs = tmp_path_factory.mktemp("logs")
            url = resources.enter_context(launched(folder, logs, ALL_FLAGS, **SWITCHES))
        plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        source = inspect_model(folder)
        prompt = tuple(requirements.probe_tokens(source))
        yield SimpleNamespace(**locals())


@pytest.fixture
def served(running):
    yield running
    restore(running)


def restore(served):
    if call(served.url, "/weight_info")["weight_version"] != "default":
        own = {"method": "reload_weights", "kwargs": {"weights_path": served.folder}}
        call(served.url, "/pause?mode=wait")
        call(served.url, "/collective_rpc", own)
        call(served.url, "/resume")
        call(served.url, "/update_weight_version", {"new_version": "default"})


def through(served):
    return {"backend": "vllm", "urls": [served.url]}


@pytest.fixture
def sampler(served, tmp_path):
    """With no weights in this process, as `covey phase generate` has it."""
    settings = Settings(model=served.folder, out=str(tmp_path), sampler=through(served))
    with ExitStack() as resources:
        spec = BackendSpec(settings, served.source, 64, [Sampling()], 32)
        remote = backends.start_sampler(spec, resources)
        remote.load(Weights(0, {}))
        yield remote


def close(served, found, expected):
    torch.testing.assert_close(found, expected.detach(), atol=served.tolerance, rtol=0)


def test_ids_and_heads_are_plain_transformers_at_the_temperature(served, sampler):
    asked = [Request(served.prompt, seed, 8, 0, Sampling(1.5), top_logprobs=3) for seed in range(4)]
    completions, outside = sample(sampler, asked), 0
    for done in completions:
        own = trace(served.prompt, done.tokens)
        expected = plain_logprobs(served.plain, own.tokens, own.mask, 1.5)
        close(served, done.logprobs, expected.gather(1, own.targets)[:, 0])
        close(served, done.head.logprobs, expected.topk(3).values)
        close(served, done.head.logprobs, expected.gather(1, done.head.ids))
        outside += int((done.head.ids != own.targets).all(1).sum())
    assert outside > 0
    assert len({tuple(done.tokens) for done in completions}) > 1


def test_truncation_leaves_empty_slots_in_a_complete_head(served, sampler):
    [done] = sample(sampler, [Request(served.prompt, 1, 4, 0, Sampling(top_k=2), top_logprobs=8)])
    assert done.head.complete.all()
    assert (done.head.ids[:, -1] == NO_TOKEN).all() and (done.head.ids[:, :2] >= 0).all()
    torch.testing.assert_close(done.head.logprobs.exp().sum(1), torch.ones(len(done.tokens)))


def test_a_stop_string_ends_the_ids_too(served, sampler):
    greedy = Sampling(temperature=0, repetition_penalty=2.0)
    [free] = sample(sampler, [Request(served.prompt, 0, 10, 0, greedy)])
    stop = served.source.decode(free.tokens[:5])[-2:]
    [stopped] = sample(sampler, [Request(served.prompt, 0, 10, 0, greedy, (stop,))])
    assert stopped.finish == "stop"
    assert stopped.tokens == free.tokens[: min(5, len(stopped.tokens))]


def test_it_teaches_with_plain_transformers_scores(served):
    tokens, mask = list(served.prompt[:8]), [0, 0, 1, 1, 0, 0, 1, 0]
    expected = plain_logprobs(served.plain, tokens, mask)[range(3), [tokens[i] for i in (2, 3, 6)]]
    with ExitStack() as resources:
        teacher = VllmTeacher([served.url], served.source, 600, resources)

        async def several():
            return await asyncio.gather(*(teacher.score(tokens, mask, 1.0) for _ in range(6)))

        for scores in asyncio.run(several()):
            close(served, scores, expected)


def test_a_teachers_padding_is_found(served):
    student = inspect_model(served.folder)
    student.config.vocab_size += 21
    with ExitStack() as resources:
        teacher = VllmTeacher([served.url], student, 600, resources)
    assert teacher.vocabulary == served.source.vocabulary


def drift(start, rollouts, temperature):
    """How far the sampler's log-probabilities are from the starting model's, on average."""
    drifts = []
    for line in rollouts:
        sampled = torch.tensor(line["tokens"])[torch.tensor(line["mask"]).bool()]
        before = plain_logprobs(start, line["tokens"], line["mask"], temperature).detach()
        drifts.append(torch.tensor(line["logprobs"]) - before.gather(1, sampled[:, None])[:, 0])
    return torch.cat(drifts).abs().mean()


@pytest.mark.parametrize("rank", [4, 0], ids=["adapter", "in full"])
def test_a_run_keeps_its_gap_small_across_weight_syncs(served, tmp_path, rank):
    given = {
        "steps": 4,
        "sampler": through(served),
        "data": {"system": "add"},
        "lora": {"rank": rank},
        "rollout": {"prompts": 2, "temperature": 0.8},
        "optimizer": {"lr": served.lr if rank else served.lr / 10},
    }
    run = runs.train(served.folder, tmp_path / "run", **given)

    assert all(line["gap/abs_max"] < served.tolerance for line in run.metrics), run.metrics
    moved, gap = drift(served.plain, runs.rollouts(run, 4), 0.8), run.metrics[-1]["gap/abs_mean"]
    assert moved > 5 * gap + 0.01, "the weights must move, or a lost sync would not show"
    assert len(call(served.url, "/v1/models")["data"]) == 1
    assert not (tmp_path / "run" / ".vllm").exists()


def test_an_agents_branches_are_learnt_in_the_context_that_the_server_had(served, tmp_path):
    given = {"agent": branching, "rewards": [], "rollout": {"prompts": 2, "group_size": 2}}
    run = runs.train(served.folder, tmp_path / "run", sampler=through(served), **given)
    for line in run.metrics:
        assert (line["turns/mean"], line["failed"]) == (5, 0) and line["branches/mean"] >= 3
        assert line["gap/abs_max"] < served.tolerance


@pytest.mark.parametrize(
    ("misnamed", "named"), [("", "any layer,"), ("down_proj", "mlp.down_proj,")], ids=["all", "one"]
)
@pytest.mark.parametrize("standalone", [False, True], ids=["run", "standalone"])
def test_an_adapter_that_the_server_ignores_is_caught_at_start_up(
    served, tmp_path, monkeypatch, misnamed, named, standalone
):
    def served_name(_, name):
        return name.replace("model.", "model.decoder.", 1) if misnamed in name else name

    monkeypatch.setattr(publisher.WeightPublisher, "_served_name", served_name)
    given = {"sampler": through(served), "lora": {"rank": 4}}
    with pytest.raises(InputError, match=f"does not apply it to {named}"), ExitStack() as resources:
        if standalone:
            settings = Settings(model=served.folder, out=str(tmp_path), **given)
            spec = BackendSpec(settings, served.source, 64, [Sampling()], 32)
            backends.start_sampler(spec, resources).load(Weights(0, {}))
        else:
            runs.train(served.folder, tmp_path, **given)
    assert not (tmp_path / "metrics.jsonl").exists()
    assert len(call(served.url, "/v1/models")["data"]) == 1


def test_sleep_names_its_flag_and_leaves_the_server_awake(served, tmp_path, monkeypatch):
    given = {"sampler": through(served) | {"sleep": True}, "optimizer": {"lr": served.lr}}
    given["rollout"] = {"prompts": 1, "max_tokens": 4}
    if not URL:
        with pytest.raises(InputError, match=r"--enable-sleep-mode: sampler\.sleep"):
            runs.train(served.folder, tmp_path / "refused", **given)

    async def nothing(*_):
        return []

    # vLLM refuses the flag on a CPU. Without it, it still stops and starts when it is told to.
    monkeypatch.setattr(requirements.ServerRequirements, "missing_for_sleep", nothing)
    seen = []
    given["callbacks"] = [lambda *_: seen.append(call(served.url, "/is_sleeping")["is_sleeping"])]
    run = runs.train(served.folder, tmp_path / "run", **given)
    assert all(line["gap/abs_max"] < served.tolerance for line in run.metrics)
    assert seen[0] and not call(served.url, "/is_sleeping")["is_sleeping"]


def test_its_token_counters_show_its_progress(served, sampler):
    async def counters():
        server = VllmClient(served.url, 60)
        await server._check_progress()
        return server._counters

    before = asyncio.run(counters())
    assert before == asyncio.run(counters())
    sample(sampler, [Request(served.prompt, 0, 4, 0)])
    assert asyncio.run(counters()) != before


def test_c_reads_its_replies_as_json_does(served):
    request = Request(served.prompt, 3, 12, 0, Sampling(1.5, top_k=9), top_logprobs=4)
    name = call(served.url, "/v1/models")["data"][0]["id"]
    body = completions.sampling_body(request, served.source) | {"model": name}
    content = asyncio.run(VllmClient(served.url, 600).complete(body))
    assert_read_alike(content, body, request, served.source)


def test_a_rank_above_the_servers_is_named(served, tmp_path):
    with pytest.raises(InputError, match=r"--max-lora-rank 320: lora\.rank is 300"):
        runs.train(served.folder, tmp_path, sampler=through(served), lora={"rank": 300})


def test_more_stop_strings_than_the_server_takes_are_named(served, tmp_path):
    rollout = {"stop": [f"stop {n}" for n in range(99)]}
    with pytest.raises(InputError, match=r"VLLM_MAX_STOP_STRINGS=99: rollout\.stop"):
        runs.train(served.folder, tmp_path, sampler=through(served), rollout=rollout)


@pytest.mark.parametrize("kind", ["stand-in", REAL])
def test_each_missing_flag_is_named(kind, tiny_model, tmp_path):
    if kind == "real" and not PYTHON:
        pytest.skip("it starts a server of its own")
    folder = shutil.copytree(tiny_model(**SIZES), tmp_path / "opinionated")
    defaults = {"do_sample": True, "temperature": 0.3, "top_k": 3}
    Path(folder, "generation_config.json").write_text(json.dumps(defaults))
    with ExitStack() as resources:
        if kind == "real":
            options, switch = "--logprobs-mode processed_logprobs", {launch.LORA_UPDATING: "1"}
            url = resources.enter_context(launched(str(folder), tmp_path, options, **switch))
        else:
            lacking = {"neutral_defaults": False, "enable_lora": False, "development_mode": False}
            url = resources.enter_context(StandIn(str(folder), max_logprobs=20, **lacking)).url
        remote, messages = {"backend": "vllm", "urls": [url]}, []
        for rank in (4, 0):
            with pytest.raises(InputError) as error:
                runs.train(str(folder), tmp_path / "run", sampler=remote, lora={"rank": rank})
            messages.append(str(error.value).splitlines()[1:-2])

    common = ["  --max-logprobs 32", "  --generation-config vllm"]
    assert [[line.partition(":")[0] for line in lines] for lines in messages] == [
        [*common, "  --enable-lora"],
        [*common, "  VLLM_SERVER_DEV_MODE=1"],
    ]


LACKS = {"entropy", "heated scores"}


@pytest.mark.parametrize(
    "running", [pytest.param("stand-in", marks=pytest.mark.backends), REAL], indirect=True
)
class TestSampler(SamplerContract):
    draws = 500

    @pytest.fixture(scope="class")
    @classmethod
    def offer(cls, running):
        if URL and running.request.param == "real":
            pytest.skip("the suite is written for the tiny model")
        return Offer(running.folder, {"sampler": through(running)}, LACKS, tolerance=1e-3)
