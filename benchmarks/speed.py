"""covey's speed and memory beside TRL's, and beside the arithmetic floor.

The sides run one after the other, each in a new process with empty compile caches. Rates are over
whole steps after the first. Overrides of the model, the rollout's size or the dtype reach TRL too.
"""

import argparse
import shutil
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks import floor, random_models, results, stand_ins, workloads
from benchmarks.results import Record
from benchmarks.sides import launch
from benchmarks.workloads import WORKLOADS, RecipeWorkload, Workload
from covey.config import load
from covey.config.settings import Settings
from covey.errors import InputError
from covey.kernels import hardware

_PHASES = ("sample", "reward", "learn", "sync")


def prepare(
    workload: Workload | RecipeWorkload, args: argparse.Namespace, folder: Path
) -> Settings:
    """covey's settings, with the model fetched and the prompts written into `folder`."""
    settings = load(workload.config(), args.overrides)
    name = str(settings.model)
    try:
        model = launch.fetch(name)
    except Exception as error:  # The hub's client fails in many ways.
        raise InputError(f"Cannot fetch {name}: {error}") from error
    if isinstance(workload, RecipeWorkload):
        return load(workload.config(), args.overrides, {"model": model, "steps": args.steps})
    examples = workloads.gsm8k(args.data)
    tokenizer = AutoTokenizer.from_pretrained(model)
    if workload.shape:
        shape = random_models.SHAPES[workload.shape]
        built = random_models.build(shape, tokenizer, torch.device("cpu"))
        model = random_models.save(built, tokenizer, folder / "random")
    if args.unfused:
        model = stand_ins.unfused(model, folder / "unfused")
    encode = tokenizer.encode
    count = int(settings.rollout.prompts) * max(args.steps, args.trl_steps)
    prompts = workloads.prompts(examples, count, workload.prompt_tokens, lambda t: len(encode(t)))
    file = workloads.write_prompts(prompts, folder)
    own = {"model": model, "steps": args.steps, "data": {"train": file}}
    return load(workload.config(), args.overrides, own)


def timed_steps(run: Record) -> list[Record]:
    return run["events"][1:] or run["events"]


def summarise(run: Record) -> Record:
    """The figures of a run's steps after the first, or of its only step."""
    first, later = run["events"][0], timed_steps(run)
    seconds = sum(event["seconds"] for event in later)
    sampled = sum(event["sampled"] for event in later)
    return {
        "rate": sampled / seconds,
        "step": seconds / len(later),
        "sampled": sampled / len(later),
        "memory": run["memory"] / 1e9,
        "gpu_memory": later[-1].get("gpu_memory", 0) / 1e9,
        "first": first["clock"] - run["launched"],
    }


def breakdown(run: Record, settings: Settings) -> Record:
    """covey's mean step after the first: its phases, and its floor at the best rate measured.

    A model with a vision tower has no floor here, which counts only a text decoder's products.
    """
    later = timed_steps(run)
    phases = {p: statistics.fmean(e["metrics"][f"time/{p}"] for e in later) for p in _PHASES}
    config = AutoConfig.from_pretrained(settings.model)
    if hasattr(config, "vision_config"):
        return {"phases": phases}
    device = hardware.choose_device(settings.device)
    dtype = hardware.choose_dtype(settings.dtype, device)
    rates = floor.matrix_rates(config, device, dtype)
    distinct, sampled = (sum(event[key] for event in later) for key in ("distinct", "sampled"))
    operations = floor.operations(config, distinct, sampled) / len(later)
    return {
        "dtype": str(dtype).removeprefix("torch."),
        "matrix_rates": rates,
        "distinct": distinct / len(later),
        "operations": operations,
        "floor": operations / max(rates.values()),
        "phases": phases,
    }


def comparison(sides: dict[str, Record]) -> str:
    """Of two sides, also the first's figures over the second's."""
    columns = {
        "rate": ("Tokens/s", ",.1f"),
        "step": ("Step, s", ".1f"),
        "sampled": ("Tokens a step", ",.0f"),
        "memory": ("Peak memory, GB", ".2f"),
        "first": ("Launch to end of step 1, s", ".1f"),
    }
    if all(side["gpu_memory"] for side in sides.values()):
        columns["gpu_memory"] = ("Peak GPU memory, GB", ".1f")
    rows = [["", *(title for title, _ in columns.values())]]
    for name, side in sides.items():
        rows.append([name, *(format(side[key], form) for key, (_, form) in columns.items())])
    if len(sides) == 2:
        top, bottom = sides.values()
        rows.append([" / ".join(sides), *(f"{top[key] / bottom[key]:.3g}×" for key in columns)])
    return results.table(rows)


def explanation(covey: Record) -> str:
    phases = covey["phases"] | {"other": covey["step"] - sum(covey["phases"].values())}
    step = f"covey's step: {', '.join(f'{name} {s:.2f} s' for name, s in phases.items())}."
    if "floor" not in covey:
        return step
    library, rate = max(covey["matrix_rates"].items(), key=lambda item: item[1])
    return (
        f"{step}\n"
        f"Floor: {covey['floor']:.1f} s, for {covey['distinct']:,.0f} distinct tokens: "
        f"{covey['operations'] / 1e12:.2f} TFLOP at {rate / 1e9:,.0f} GFLOP/s "
        f"({covey['dtype']}, {library}). covey takes {covey['step'] / covey['floor']:.2f}× that."
    )


def require_same_adapter(covey: Record, trl: Record) -> None:
    """Refuse a comparison in which the two sides read `lora.targets` differently."""
    ours, theirs = (run["events"][0]["trained_weights"] for run in (covey, trl))
    if ours != theirs:
        raise InputError(
            f"covey trains {ours:,} weights and TRL {theirs:,}. Name the modules in lora.targets."
        )


def measure(
    name: str, workload: Workload | RecipeWorkload, args: argparse.Namespace
) -> dict[str, Record]:
    with TemporaryDirectory() as folder:
        settings = prepare(workload, args, Path(folder))
        about = {
            "workload": name,
            "model": getattr(workload, "shape", None) or workload.config()["model"],
            "overrides": args.overrides,
        }
        about |= {"unfused": args.unfused, "hardware": _hardware(settings)}
        print(f"\n{name}: covey", flush=True)
        run = launch.run_covey(settings)
        sides = {"covey": summarise(run) | breakdown(run, settings)}
        results.append(args.file, about | {"side": "covey"} | sides["covey"] | {"run": run})
        if args.trl_python:
            print(f"{name}: TRL", flush=True)
            matched = settings.model_copy(update={"steps": args.trl_steps})
            peer = launch.run_trl(args.trl_python, matched, micro_batch=args.trl_micro_batch)
            require_same_adapter(run, peer)
            sides["TRL"] = summarise(peer)
            results.append(args.file, about | {"side": "TRL"} | sides["TRL"] | {"run": peer})
    rollout = settings.rollout
    size = f"{rollout.prompts} prompts × {rollout.group_size} × {rollout.max_tokens} tokens"
    print(f"\n{name}, {size}, on {about['hardware']}\n")
    print(f"{comparison(sides)}\n\n{explanation(sides['covey'])}", flush=True)
    return sides


def _hardware(settings: Settings) -> str:
    on_gpu = hardware.choose_device(settings.device).type == "cuda"
    return results.hardware() + (f", {torch.cuda.get_device_name()}" if on_gpu else "")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="covey's settings; put them first")
    add("--trl-python", help="an interpreter with benchmarks/requirements.txt installed")
    add("--no-peer", action="store_true", help="run only covey")
    add("--workloads", nargs="+", choices=[*WORKLOADS, "W5"], default=["W1", "W2", "W3"])
    add("--unfused", action="store_true", help="keep the model off covey's fused block")
    add("--scale", type=int, help="covey only: W1 with this many times the prompts, against W1")
    add("--data", help="GSM8K's training file; by default $COVEY_GSM8K/train.jsonl, or the hub's")
    add("--steps", type=int, default=2, help="covey's steps")
    add("--trl-steps", type=int, default=2)
    add("--trl-micro-batch", type=int, default=launch.MICRO_BATCH)
    add("--out", type=Path, default=results.FOLDER)
    args = parser.parse_args()
    if args.no_peer or args.scale:
        args.trl_python = None
    elif not shutil.which(args.trl_python or ""):
        parser.error("name an interpreter that has TRL with --trl-python, or pass --no-peer")
    if min(args.steps, args.trl_steps) < 2:
        parser.error("each side needs at least 2 steps, since the first is not counted")
    args.file = args.out / f"speed-{time.strftime('%Y%m%d-%H%M%S')}.jsonl"
    return args


def main() -> None:
    args = _arguments()
    if args.scale:
        small = measure("W1", WORKLOADS["W1"], args)
        prompts = load(WORKLOADS["W1"].config(), args.overrides).rollout.prompts * args.scale
        args.overrides = [*args.overrides, f"rollout.prompts={prompts}"]
        large = measure(name := f"{args.scale} × W1", WORKLOADS["W1"], args)
        print(f"\n{comparison({name: large['covey'], 'W1': small['covey']})}")
    else:
        for name, workload in WORKLOADS.items():
            if name.startswith(tuple(args.workloads)):
                measure(name, workload, args)
    print(f"\nResults: {args.file}")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(str(error)) from None
