"""From what `build_datasets` returns to each rank's batches.

`Feeds` makes a `Feed` for each split: an `IndexedFeed` for a map-style dataset, or a `StreamFeed`
for an iterable one. A feed yields this rank's `RankShare` of each global batch, and can start from
any `Position`, which is how a run resumes.
"""

from .feeds import Feed, Feeds
from .plan import Position, RankShare, length, to_device
from .splits import Splits, build_splits, stage_of

__all__ = [
    "Feed",
    "Feeds",
    "Position",
    "RankShare",
    "Splits",
    "build_splits",
    "length",
    "stage_of",
    "to_device",
]
