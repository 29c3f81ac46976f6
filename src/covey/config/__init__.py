"""The settings of a run: their types and defaults, the algorithm presets, and how to load them."""

from covey.config.loading import load

__all__ = ["load"]
