"""The names that the back ends and the worker import."""

from . import REFERENCE, is_credential, mask_pattern, masked_values, masks, revealed, unresolved

__all__ = [
    "REFERENCE",
    "is_credential",
    "mask_pattern",
    "masked_values",
    "masks",
    "revealed",
    "unresolved",
]
