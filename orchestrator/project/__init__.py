"""Which project this is: what stays the same when it is moved or cloned, and differs from another's."""

from .identity import CONFIRMATION, RECORD, Match, ProjectIdentity, new_id

__all__ = ["CONFIRMATION", "RECORD", "Match", "ProjectIdentity", "new_id"]
