"""Read data sets into examples, and feed them to training in a seeded order."""

from covey.data.feed import Feed
from covey.data.fingerprints import fingerprint, overlap
from covey.data.reading import held_out_rows, load, scorable, training_rows
from covey.data.sources import describe, storable

__all__ = [
    "Feed",
    "describe",
    "fingerprint",
    "held_out_rows",
    "load",
    "overlap",
    "scorable",
    "storable",
    "training_rows",
]
