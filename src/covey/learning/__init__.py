"""The stages of the loop that turn graded groups into optimizer updates."""

from covey.learning.dynamic_sampling import DynamicSampling
from covey.learning.method import Method
from covey.learning.metrics import all_wrong, group_metrics
from covey.learning.update import Outcome

__all__ = ["DynamicSampling", "Method", "Outcome", "all_wrong", "group_metrics"]
