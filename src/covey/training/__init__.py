"""Build a run from its settings, and run it. Start reading at loop.py."""

from covey.training.build import train
from covey.training.inference import evaluate, export, sample

__all__ = ["evaluate", "export", "sample", "train"]
