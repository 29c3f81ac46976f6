"""A short text profile of covey's decode steps and of its learner, taken after the timed steps.

It goes through the `Sampler` and `Learner` contracts alone. Each piece of work is recorded twice:
by PyTorch's profiler for the kernels, and by cProfile for the host's Python.
"""

import asyncio
import cProfile
import pstats
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from covey.contracts import Learner, Sampler
from covey.training.loop import Loop
from covey.types import Group, Request, TrainSequence

_DECODE_STEPS = 16
_SETTLING_STEPS = 8
_LEARNER_GROUPS = 4
_KERNEL_LINES, _CALL_LINES, _PYTHON_LINES = 28, 5, 14

Timings = dict[str, list[float]]
"""The seconds that each call of a kernel or function took, by its name."""


def write_profile(loop: Loop, groups: Sequence[Group], path: Path) -> None:
    """Append to `path` profiles of early and of late decode steps, and of the learner."""
    version = loop.checkpointer.done
    loop.sampler.load(loop.learner.weights(version))
    longest = max(sum(episode.mask) for group in groups for episode in group.episodes)
    for position in (longest // 8, 3 * longest // 4):
        loop.sampler_wait(_profile_decoding(loop.sampler, groups, position, version, path))
    _profile_learning(loop.learner, groups[:_LEARNER_GROUPS], path)


async def _profile_decoding(
    sampler: Sampler, groups: Sequence[Group], position: int, version: int, path: Path
) -> None:
    """Profile the batch as it was `position` tokens into the replies, which are prefilled."""
    episodes = [e for group in groups for e in group.episodes if sum(e.mask) > position]
    prompts = [tuple(e.tokens[: e.mask.index(1) + position]) for e in episodes]

    def start(prompt: tuple[int, ...], seed: int, tokens: int) -> asyncio.Task:
        request = Request(prompt, seed, tokens, version, end_tokens=frozenset())
        return asyncio.create_task(sampler.sample(request))

    # Three more requests serve as clocks: they end where a recording should start or stop.
    marks = [_SETTLING_STEPS + n * _DECODE_STEPS for n in range(3)]
    rows = [start(prompt, seed, marks[-1] + 2) for seed, prompt in enumerate(prompts)]
    settled, first_end, second_end = (start(prompts[0], 0, tokens) for tokens in marks)
    await settled
    title = f"A decode step of {len(rows)} rows, {position} tokens into their replies"
    with _recording_kernels(title, _DECODE_STEPS, path):
        await first_end
    with _recording_python(_DECODE_STEPS, path):
        await second_end
    await asyncio.gather(*rows)


def _profile_learning(learner: Learner, groups: Sequence[Group], path: Path) -> None:
    batch = []
    for episode in (episode for group in groups for episode in group.episodes):
        targets = torch.tensor(episode.tokens)[torch.tensor(episode.mask).bool(), None]
        batch.append(TrainSequence(episode.tokens, episode.mask, targets))

    def backward() -> None:
        learner.backward(batch, lambda _, scores: -scores.logprobs.mean())
        learner.discard()

    backward()  # The sampler's memory changes hands here, which is not to be recorded.
    tokens = sum(len(sequence.targets) for sequence in batch)
    with _recording_kernels(f"The learner on {len(groups)} groups, {tokens:,} tokens", 1, path):
        backward()
    with _recording_python(1, path):
        backward()


@contextmanager
def _recording_kernels(title: str, steps: int, path: Path) -> Iterator[None]:
    """Write the time of each GPU kernel, or on a CPU of each operator, over `steps`."""
    on_gpu = torch.cuda.is_initialized()
    _synchronize()
    # Recording operators too would slow the host, and so make a GPU seem idle.
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as trace:
        start = perf_counter()
        yield
        _synchronize()
        seconds = perf_counter() - start
    kernels: Timings = defaultdict(list)
    calls: Timings = defaultdict(list)
    spans = []
    for event in trace.events():
        is_kernel = event.device_type == DeviceType.CUDA if on_gpu else event.cpu_parent is None
        span = event.time_range.start / 1e6, event.time_range.end / 1e6
        if is_kernel:
            spans.append(span)
        if is_kernel or on_gpu:
            (kernels if is_kernel else calls)[event.name].append(span[1] - span[0])
    lines = [
        f"\n== {title}: {seconds / steps * 1e3:.2f} ms, {len(spans) / steps:,.0f} kernels, "
        f"device busy {covered(spans) / seconds:.0%}",
        *_top("kernel", kernels, _KERNEL_LINES, steps),
        *_top("call to the driver", calls, _CALL_LINES, steps),
    ]
    _append(path, lines)


@contextmanager
def _recording_python(steps: int, path: Path) -> Iterator[None]:
    """Write the time spent in each function itself, over `steps`."""
    with cProfile.Profile() as recording:
        yield
    functions = pstats.Stats(recording).stats.items()  # type: ignore[attr-defined]
    rows = [
        (own, calls, f"{Path(file).name}:{line} {name}")
        for (file, line, name), (_, calls, own, *_) in functions
    ]
    _append(path, _table("Python function, under cProfile", rows, _PYTHON_LINES, steps))


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the union of some intervals, which may overlap."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _top(heading: str, timings: Timings, count: int, steps: int) -> list[str]:
    rows = [(sum(times), len(times), name) for name, times in timings.items()]
    return _table(heading, rows, count, steps) if rows else []


def _table(heading: str, rows: list[tuple[float, int, str]], count: int, steps: int) -> list[str]:
    """The slowest `count` of some rows of (seconds, calls, name), each divided by `steps`."""
    total = sum(seconds for seconds, _, _ in rows)
    lines = [f"{'ms':>9} {'share':>5} {'calls':>7}  {heading}"]
    for seconds, calls, name in sorted(rows, reverse=True)[:count]:
        for noise in ("void ", "at::native::", "(anonymous namespace)::"):
            name = name.replace(noise, "")
        figures = f"{seconds / steps * 1e3:9.3f} {seconds / total:5.0%} {calls / steps:7.1f}"
        lines.append(f"{figures}  {name[:130]}")
    return lines


def _append(path: Path, lines: Sequence[str]) -> None:
    with path.open("a") as file:
        file.write("\n".join(lines) + "\n")


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
