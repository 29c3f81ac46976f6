"""Check covey's GPU kernels, and time W4 beside TRL and beside the card's floor, with no network.

The models are random, in Qwen3's shapes, and end a reply with a steady chance at each token. Each
part runs in a process of its own, so it survives the failure of another. A side's first step
compiles and warms up, and is not counted. Runs with the same --out add to one table.

A rehearsal on a CPU: rollout.prompts=2 rollout.max_tokens=32 --shapes tiny --mean-tokens 16
"""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from transformers import AutoConfig
from transformers.utils.logging import disable_progress_bar

from benchmarks import floor, random_models, results, workloads
from benchmarks.gpu import report, trl_settings
from benchmarks.results import Record
from benchmarks.sides import launch
from benchmarks.workloads import W4
from covey.config import load
from covey.config.settings import Settings
from covey.errors import InputError
from covey.kernels import hardware

_PARTS = ("kernels", "covey", "trl")
_SHOWN_OUTPUT = 1500
"""How many characters of a side's output to print. The log has all of it."""


class Benchmark:
    """The parts of the benchmark, and the files in `args.out` that they add to."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self._args, self._scratch = args, scratch
        self._began = psutil.Process().create_time()
        self._deadline = self._began + args.deadline
        settings = load(W4.config() | {"data": {"train": "-"}}, args.overrides)
        self._rollout = settings.rollout
        self._device = hardware.choose_device(settings.device)
        self._dtype = hardware.choose_dtype(settings.dtype, self._device)
        self._limits: floor.Limits | None = None
        self.failed: list[str] = []

    def run(self) -> None:
        args = self._args
        with ThreadPoolExecutor(1) as background:  # Neither is timed, so the two can overlap.
            if "kernels" in args.parts:
                background.submit(self._attempt, "the kernels' check", self._check_kernels)
            if {"covey", "trl"} & set(args.parts):
                self._attempt(f"the {args.shapes[0]} model", partial(self._model, args.shapes[0]))
        for shape in args.shapes:
            if "covey" in args.parts:
                self._attempt(f"covey on {shape}", partial(self._run_covey, shape))
            if "trl" in args.parts and shape in (args.trl_shapes or args.shapes[:1]):
                self._attempt(f"TRL on {shape}", partial(self._run_trl, shape))
        self._say("Done.")

    def _attempt(self, name: str, part: Callable[[], object]) -> None:
        """Run a part if there is time left. If it fails, say so and go on."""
        if time.time() > self._deadline:
            self.failed.append(name)
            self._say(f"No time is left for {name}.")
            return
        self._say(f"Starting {name}.")
        try:
            part()
        except (Exception, launch.SideFailed) as error:
            self.failed.append(name)
            expected = isinstance(error, launch.SideFailed | InputError)
            self._say(f"FAILED: {name}\n{error if expected else traceback.format_exc()}")

    def _check_kernels(self) -> None:
        if self._device.type != "cuda":
            self._say("There is no GPU, so no kernel is checked.")
            return
        command = [sys.executable, "-m", "benchmarks.gpu.kernel_check"]
        dtype = str(self._dtype).removeprefix("torch.")
        job = {"shapes": self._args.shapes, "device": "cuda", "dtype": dtype}
        output = self._watch("kernels", command, job, {}, self._keep_check)["output"]
        self._say(f"The kernels' check:\n{output.strip()}")

    def _keep_check(self, run: Record) -> None:
        self._keep({"side": "kernels", "output": run["output"]})

    def _model(self, shape: str) -> str:
        """The folder of a shape's random model, which is built unless it is there."""
        folder = (self._args.models or self._scratch) / f"{shape}-{self._args.mean_tokens}"
        if not folder.exists():
            sizes = random_models.SHAPES[shape]
            tokenizer = random_models.word_tokenizer(sizes["vocab_size"])
            model = random_models.build(sizes, tokenizer, self._device)
            context = min(2 * self._args.mean_tokens + self._args.prompt_tokens, 2048)
            ends = random_models.set_end_chance(model, 1 / self._args.mean_tokens, context)
            random_models.save(model, tokenizer, folder)
            low, high = 1 / ends.quantile(0.95), 1 / ends.quantile(0.05)
            self._say(f"Built {shape}. A token ends a reply 1 time in {low:,.0f} to {high:,.0f}.")
            del model, ends
            torch.cuda.empty_cache()
        return str(folder)

    def _settings(self, shape: str) -> tuple[Settings, int]:
        """covey's settings for a shape, and the length of the longest prompt."""
        args = self._args
        count = int(self._rollout.prompts) * max(args.steps, 1 + args.trl_steps)
        vocab_size = random_models.SHAPES[shape]["vocab_size"]
        prompts = random_models.word_prompts(vocab_size, count, args.prompt_tokens)
        data = {"train": workloads.write_prompts(prompts, self._scratch)}
        own = {"model": self._model(shape), "steps": args.steps, "data": data}
        return load(W4.config(), args.overrides, own), max(len(text.split()) for text in prompts)

    def _measured_limits(self) -> floor.Limits:
        if self._limits is None:
            self._limits = bandwidth, flops = floor.measure_limits(self._device, self._dtype)
            torch.cuda.empty_cache()
            rates = f"{bandwidth / 1e9:,.0f} GB/s, {flops / 1e12:,.2f} TFLOP/s"
            self._say(f"{self._hardware()}: {rates}, torch {torch.__version__}.")
        return self._limits

    def _run_covey(self, shape: str) -> None:
        (settings, _), limits = self._settings(shape), self._measured_limits()
        job, name = launch.covey_job(settings), f"covey on {shape}"
        if not self._args.no_profile:
            job["profile"] = str((self._args.out / "profile.txt").resolve())
            self._append("profile.txt", f"\n#### {name} {' '.join(self._args.overrides)}")

        def keep(run: Record) -> None:
            if not run["events"]:
                return
            config = AutoConfig.from_pretrained(settings.model)
            own = report.covey_figures(run, config, self._dtype.itemsize, limits)
            notes = [each for each in self._args.overrides if not each.startswith("rollout.")]
            if len(run["events"]) == 1:
                notes.append("(first step)")
            self._keep_run(shape, "covey", notes, run, own | {"limits": limits._asdict()})

        output = self._watch(name, launch.COVEY, job, {}, keep)["output"]
        print(output[-_SHOWN_OUTPUT:].strip(), flush=True)

    def _run_trl(self, shape: str) -> None:
        args = self._args
        if not trl_settings.has_package(args.trl_python, "trl"):
            raise InputError("Name an interpreter that has TRL with --trl-python.")
        generation = args.trl_generation
        if generation is None:
            generation = "vllm" if trl_settings.has_package(args.trl_python, "vllm") else "static"
        options = dict(args.trl_option)
        trl = trl_settings.TrlSettings(
            generation,
            args.trl_steps,
            args.trl_probe,
            args.trl_cudnn,
            args.trl_micro_batch,
            options,
        )
        job = trl.job(*self._settings(shape), self._memory())
        notes = [generation, f"micro-batch {job['options']['per_device_train_batch_size']}"]
        notes += [f"{key}={value}" for key, value in options.items()]
        notes += [word for word in ("cudnn", "probe") if getattr(args, f"trl_{word}")]
        self._say(f"TRL: {', '.join(notes)}. Step 1 warms up.")

        def keep(run: Record) -> None:
            if len(run["events"]) > 1:
                own = {"probe": args.trl_probe, "options": job["options"]}
                self._keep_run(shape, "TRL", notes, run, own)
                last = run["events"][-1]
                milliseconds = 1e3 * last["sampling"] / last["longest"]
                self._say(f"TRL sampled for {milliseconds:.1f} ms a token of its longest reply.")

        command = launch.trl_command(args.trl_python)
        self._watch(f"TRL on {shape}", command, job, trl.environment(), keep)

    def _watch(
        self,
        name: str,
        command: list[str],
        job: Record,
        environment: Mapping[str, str],
        keep: Callable[[Record], None],
    ) -> Record:
        """Run a process. Whether or not it fails, log its output and `keep` what it finished."""
        failure = None
        try:
            run = launch.watch(command, job, deadline=self._deadline, environment=environment)
        except launch.SideFailed as error:
            run, failure = error.run, error
        self._append("gpu.log", f"\n#### {name}\n{run['output']}")
        keep(run)
        if failure:
            raise failure
        return run

    def _keep_run(self, shape: str, side: str, notes: list[str], run: Record, own: Record) -> None:
        args, rollout = self._args, self._rollout
        work = (
            f"{shape}, {rollout.prompts} × {rollout.group_size} × {rollout.max_tokens} tokens "
            f"(prompts of {args.prompt_tokens}, an end 1 in {args.mean_tokens}), {self._hardware()}"
        )
        about = {"side": side, "shape": shape, "work": work, "notes": notes}
        details = {"overrides": args.overrides, "events": run["events"]}
        self._keep(about | report.figures(run) | own | details)

    def _keep(self, record: Record) -> None:
        results.append(self._args.out / "gpu.jsonl", record | {"torch": torch.__version__})

    def _hardware(self) -> str:
        on_gpu = self._device.type == "cuda"
        return torch.cuda.get_device_name(self._device) if on_gpu else results.hardware()

    def _memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.get_device_properties(self._device).total_memory
        return psutil.virtual_memory().total

    def _append(self, file: str, text: str) -> None:
        with (self._args.out / file).open("a") as stream:
            stream.write(text + "\n")

    def _say(self, text: str) -> None:
        print(f"[{time.time() - self._began:3.0f} s] {text}", flush=True)


def _option(text: str) -> tuple[str, object]:
    key, _, value = text.partition("=")
    return key, json.loads(value)


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, shapes = parser.add_argument, ["1.7B", "8B", "tiny"]
    add("overrides", nargs="*", metavar="key=value", help="covey's settings; put them first")
    add("--parts", nargs="*", choices=_PARTS, default=_PARTS, help="with none, only show the table")
    add("--shapes", nargs="+", choices=shapes, default=shapes[:2])
    add("--steps", type=int, default=3, help="covey's steps, of which the first is not counted")
    add("--no-profile", action="store_true")
    add("--prompt-tokens", type=int, default=W4.prompt_tokens)
    add("--mean-tokens", type=int, default=1000, help="a token ends a reply 1 time in so many")
    add("--deadline", type=float, default=520, help="seconds after which all work is stopped")
    add("--models", type=Path, help="a folder that keeps the random models between runs")
    add("--out", type=Path, default=results.FOLDER / "gpu")
    add("--earlier", nargs="+", type=Path, default=[], help="gpu.jsonl files to compare with")
    add = parser.add_argument_group("TRL", trl_settings.__doc__).add_argument
    add("--trl-python", default=sys.executable, help="an interpreter that has TRL")
    add("--trl-shapes", nargs="+", choices=shapes, help="by default the first of --shapes")
    add("--trl-steps", type=int, default=1, help="steps to time, after a short one that warms up")
    add("--trl-generation", choices=trl_settings.GENERATIONS)
    add("--trl-micro-batch", type=int)
    add("--trl-cudnn", action="store_true", help="allow cuDNN's attention")
    add("--trl-probe", action="store_true", help="sample for seconds only, to compare settings")
    add("--trl-option", type=_option, action="append", default=[], help="GRPOConfig's key=JSON")
    args = parser.parse_args(argv)
    if min(args.steps, args.trl_steps, args.prompt_tokens, args.mean_tokens - 1) < 1:
        parser.error("steps and tokens must be at least 1, and --mean-tokens at least 2")
    if missing := [str(file) for file in args.earlier if not file.is_file()]:
        parser.error(f"--earlier: there is no {missing[0]}")
    if args.parts and args.shapes != ["tiny"] and not torch.cuda.is_available():
        parser.error("W4 needs a GPU. To rehearse on a CPU, see --help")
    return args


def main(argv: list[str] | None = None) -> None:
    args = _arguments(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    disable_progress_bar()
    with TemporaryDirectory() as scratch:
        benchmark = Benchmark(args, Path(scratch))
        benchmark.run()
    files = [*args.earlier, args.out / "gpu.jsonl"]
    records = [record for file in files for record in results.read(file)]
    print(f"\n{report.table(records)}\n\nResults: {args.out}", flush=True)
    if benchmark.failed:
        raise SystemExit(f"Failed or unfinished: {', '.join(benchmark.failed)}.")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(str(error)) from None
