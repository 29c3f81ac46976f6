"""What watches a run: the diagnosis, the report and the trackers."""

from collections.abc import Iterator
from contextlib import contextmanager

from covey.config.settings import Settings
from covey.contracts import Progress
from covey.monitor import trackers
from covey.monitor.watcher import Watcher
from covey.run import RunFolder


@contextmanager
def watching(settings: Settings, folder: RunFolder, progress: Progress) -> Iterator[Progress]:
    """Nothing is written before a step is committed, and no failure here stops the run."""
    trackers.require(settings.log.trackers)
    watcher = Watcher(settings.log, folder, progress)
    failed = True
    try:
        yield watcher
        failed = False
    finally:
        watcher.close(failed=failed)
