"""The run folder: its files (`folder.py`), checkpoints, stored settings, and resuming."""

from covey.run.checkpoints import Checkpoint
from covey.run.folder import RunFolder, locate

__all__ = ["Checkpoint", "RunFolder", "locate"]
