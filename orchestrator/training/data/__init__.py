"""From what `build_datasets` returns to each rank's batches."""

from .feeds import Feed, Feeds
from .plan import Position, RankShare, length, to_device
from .splits import Splits, stage_of

__all__ = ["Feed", "Feeds", "Position", "RankShare", "Splits", "length", "stage_of", "to_device"]
