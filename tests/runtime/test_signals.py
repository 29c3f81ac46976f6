"""Real signals at chosen moments, and checkpoints between a step's updates."""

import asyncio
import multiprocessing
import shutil
import signal
import threading
from dataclasses import replace
from functools import cache
from itertools import count

import pytest
import torch

import covey
from covey.config import load
from covey.contracts import Progress
from covey.engine.learner import BuiltinLearner
from covey.errors import RunError
from covey.run import RunFolder
from covey.runtime import signals
from covey.training import checkpointer
from covey.training.build import training
from tests import runs

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
UPDATES = 6
LONG_STEPS = {
    "steps": 3,
    "algorithm": {"preset": "grpo", "epochs": 2, "minibatches": 3},
    "optimizer": {"schedule": "cosine", "warmup": 2},
    "rollout": {"top_p": 0.9},
    "data": {"eval": runs.ROWS[:2]},
}


@pytest.fixture(autouse=True)
def usual_handlers():
    usual = (signal.default_int_handler, signal.SIG_DFL, signal.SIG_DFL)
    before = list(map(signal.signal, SIGNALS, usual))
    yield
    assert tuple(map(signal.signal, SIGNALS, before)) == usual


@pytest.fixture(scope="module")
def unbroken(tiny_model, tmp_path_factory):
    @cache
    def run(merge=False):
        folder = tmp_path_factory.mktemp("unbroken")
        return runs.train(tiny_model(), folder, lora={"merge": merge}, **LONG_STEPS)

    return run


def before_call(patch, method, number, action):
    """Returns a list that gains an item for each call of the learner's method that ends."""
    original, calls, ended = getattr(BuiltinLearner, method), count(1), []

    def watched(*arguments, **keywords):
        if next(calls) == number:
            action()
        ended.append(result := original(*arguments, **keywords))
        return result

    patch.setattr(BuiltinLearner, method, watched)
    return ended


def send(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


def where(folder):
    point = RunFolder(folder).checkpoints.resume_point()
    return point and point.path.name


def assert_same_run(run, expected):
    def untimed(run):
        return [
            {k: v for k, v in line.items() if not k.startswith("time/")} for line in run.metrics
        ]

    torch.testing.assert_close(
        runs.trained_tensors(run), runs.trained_tensors(expected), atol=0, rtol=0
    )
    assert untimed(run) == untimed(expected)
    for log in ("updates.jsonl", "evals.jsonl", *(f"rollouts/step-00000{n}.jsonl" for n in "123")):
        assert runs.lines(run.path / log) == runs.lines(expected.path / log)


@pytest.mark.parametrize(
    ("number", "raised", "update", "saved", "merge"),
    [
        (signal.SIGINT, KeyboardInterrupt, 1, "within-000001", False),
        (signal.SIGTERM, SystemExit, UPDATES + 4, "within-000002", True),
        (signal.SIGUSR1, SystemExit, 2 * UPDATES, "step-000002", False),
    ],
)
def test_a_signal_in_an_update_saves_after_it_and_nothing_is_done_twice(
    tiny_model, tmp_path, unbroken, number, raised, update, saved, merge
):
    given = {"lora": {"merge": merge}, **LONG_STEPS}
    with pytest.MonkeyPatch.context() as patch:
        updates = before_call(patch, "step", update, send(number))
        with pytest.raises(raised) as caught:
            runs.train(tiny_model(), tmp_path, **given)
        assert (len(updates), where(tmp_path)) == (update, saved)
        assert raised is KeyboardInterrupt or caught.value.code == 128 + number
        run = runs.train(tiny_model(), tmp_path, **given)
        assert len(updates) == 3 * UPDATES
    assert_same_run(run, unbroken(merge))
    assert not list(tmp_path.glob("checkpoints/within-*"))


@pytest.mark.parametrize(
    ("method", "call", "costly", "saved"),
    [
        ("logprobs", 3, True, "within-000002"),
        ("backward", UPDATES + 1, True, "within-000002"),
        ("logprobs", 3, False, "step-000001"),
    ],
)
def test_before_the_first_update_a_batch_is_saved_if_it_was_costly(
    tiny_model, tmp_path, unbroken, method, call, costly, saved
):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(checkpointer, "_SECONDS_WORTH_SAVING", 0 if costly else 3600)
        before_call(patch, method, call, send(signal.SIGTERM))
        runs.train(tiny_model(), tmp_path, **LONG_STEPS)
    assert where(tmp_path) == saved
    assert RunFolder(tmp_path).checkpoints.newest().step == 1
    assert_same_run(runs.train(tiny_model(), tmp_path, **LONG_STEPS), unbroken())


def test_a_long_step_survives_a_kill_between_any_two_updates(
    tiny_model, tmp_path, unbroken, monkeypatch
):
    def crash():
        shutil.copytree(tmp_path / "live", tmp_path / "killed")  # As `kill -9` would leave it.
        raise ZeroDivisionError

    given = {"checkpoint": {"every": 100}, **LONG_STEPS}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checkpointer, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
        before_call(patch, "step", UPDATES + 5, crash)
        runs.train(tiny_model(), tmp_path / "live", **given)
    assert [path.name for path in (tmp_path / "killed/checkpoints").iterdir()] == ["within-000002"]
    with pytest.raises(covey.InputError, match="partway through step 2"):
        runs.train(tiny_model(), tmp_path / "killed", **given | {"steps": 1})

    expected = unbroken()
    updates = before_call(monkeypatch, "step", 0, None)
    assert_same_run(runs.train(tiny_model(), tmp_path / "killed", **given), expected)
    assert len(updates) == 2 + UPDATES


def test_a_checkpoint_that_is_being_written_is_finished(tiny_model, tmp_path, monkeypatch):
    before_call(monkeypatch, "save", 1, send(signal.SIGUSR1, signal.SIGTERM))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        runs.train(tiny_model(), tmp_path, checkpoint={"every": 1})
    assert where(tmp_path) == "step-000001" and len(RunFolder(tmp_path).metrics()) == 1


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_sampler_that_never_answers_does_not_hold_up_a_stop(tiny_model, tmp_path, ahead):
    stepped = threading.Event()

    class Stuck:
        """Answers the first step's requests, and no others."""

        def __init__(self, sampler):
            self.load, self._sampler, self._answers = sampler.load, sampler, 12

        async def sample(self, request):
            self._answers -= 1
            if self._answers >= 0:
                return await self._sampler.sample(request)
            if self._answers == -1 and stepped.wait(120):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            await asyncio.Event().wait()

    settings = load(runs.settings(tiny_model(), tmp_path, rollout={"max_staleness": ahead}))
    callbacks = [lambda *_: stepped.set()]
    with pytest.raises(SystemExit), training(settings, Progress(), callbacks) as loop:
        replace(loop, sampler=Stuck(loop.sampler)).run()
    assert where(tmp_path) == "step-000001"


def test_an_evaluation_that_is_cut_short_is_made_up(tiny_model, tmp_path):
    stops, seen = [signal.SIGTERM], []

    def reward(completion, held_out=None):
        if held_out and stops:
            signal.raise_signal(stops.pop())
        return runs.checksum(completion)

    given = {
        "rewards": [{"name": reward, "in_process": True}],
        "data": {"eval": [{"prompt": "9 + 9 =", "held_out": True}]},
        "eval": {"every": 1, "at_start": False},
        "callbacks": [lambda metrics, _: seen.append(metrics["step"])],
    }
    with pytest.raises(SystemExit):
        runs.train(tiny_model(), tmp_path, **given)
    assert where(tmp_path) == "step-000001" and not RunFolder(tmp_path).evaluations()
    runs.train(tiny_model(), tmp_path, **given)
    assert [line["step"] for line in RunFolder(tmp_path).evaluations()] == seen == [1, 2]


def test_a_second_ctrl_c_leaves_at_once_and_saves_nothing(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", -1)
    updates = before_call(monkeypatch, "step", UPDATES + 2, send(signal.SIGINT, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        runs.train(tiny_model(), tmp_path, **LONG_STEPS)
    assert (len(updates), where(tmp_path)) == (UPDATES + 1, None)


def test_one_ctrl_c_that_arrives_twice_counts_once(monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", 600)
    with pytest.raises(KeyboardInterrupt), signals.on_signals(), signals.at_safe_points():
        send(signal.SIGINT, signal.SIGINT)()
        forced = signals.forced()
    assert not forced and not signals.requested()


def test_the_callers_handler_is_called_after_saving_and_stays(tiny_model, tmp_path, monkeypatch):
    def requeue(number, frame):
        saved.append(where(tmp_path))

    saved = []
    signal.signal(signal.SIGUSR1, requeue)
    before_call(monkeypatch, "step", 1, send(signal.SIGUSR1))
    with pytest.raises(SystemExit):
        runs.train(tiny_model(), tmp_path)
    assert saved == ["step-000001"]
    assert signal.signal(signal.SIGUSR1, signal.SIG_DFL) is requeue


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_still_be_terminated():
    with signals.on_signals(), signals.at_safe_points():
        child = multiprocessing.get_context("fork").Process(target=send(signal.SIGTERM))
        child.start()
        child.join()
    assert child.exitcode == 128 + signal.SIGTERM


def test_it_trains_off_the_main_thread(tiny_model, tmp_path):
    thread = threading.Thread(target=runs.train, args=(tiny_model(), tmp_path))
    thread.start()
    thread.join()
    assert where(tmp_path) == "step-000002"


def test_a_save_that_fails_too_does_not_hide_the_cause(tiny_model, tmp_path, monkeypatch, caplog):
    def fail(message):
        raise RunError(message)

    before_call(monkeypatch, "backward", 2, lambda: fail("the cause"))
    before_call(monkeypatch, "save", 1, lambda: fail("a consequence"))
    with pytest.raises(RunError, match="the cause"):
        runs.train(tiny_model(), tmp_path)
    assert "Step 1 is not saved: a consequence" in caplog.text
