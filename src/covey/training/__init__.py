"""From settings to a running job. This is the only place that knows the back ends by name."""

from covey.training.build import train
from covey.training.inference import evaluate, export, sample

__all__ = ["evaluate", "export", "sample", "train"]
