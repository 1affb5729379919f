"""The names of the files in an XP's folder, and for which of them a host's cache is trusted.

Other packages reach these files through `XP` and `Attempt`. docs/storage.md says what each holds.
"""

from pathlib import Path
from typing import Any, TypeVar

from ..util import records

T = TypeVar("T")

# In an XP's folder.
IDENTITY = "xp.json"
CONFIG = "config.yaml"
CONFIG_BESIDE_DORA = "orch.yaml"
"""A Dora project works inside its XP's folder, and may well write a config.yaml of its own."""
HISTORY = "history.json"
HISTORY_SIDECAR = ".orch-summary.jsonl"
XP_RESULT = ".orch-result.json"
"""Hidden, since the user's code may well write a result.json of its own."""
DRIFT = "drift.json"
INPUTS = "inputs.json"
"""What the XP's results were made from. In an attempt's folder, what that attempt used."""
KEPT = "kept.json"
ANSWERS = "resolved"
"""A folder with the value of each resolver that changes."""
COMMITTED = "committed.json"
NUMBERING = ".orch-epochs.json"
ANNOTATIONS = "annotations"
ATTEMPTS = "attempts"
CHECKPOINTS = "checkpoints"
EVALUATIONS = "evaluations"
RESUME = "orch-resume"
"""Until the XP completes: for each Lightning or Trainer training, a folder with `CHECKPOINTS`."""
WORKSPACE = ".workspace"
"""It has copies of the project's files and links to its data, which are no results of the XP."""
HYDRA_OUTPUT = "run"
"""Hydra's output folder. An app may write any name there, also one that orch has a use for."""

# In an attempt's folder.
SPEC = "attempt.json"
START = "start.json"
HEARTBEAT = "pulse.json"
EXIT_RECORD = "ending.json"
CANCELLATION = "cancel.json"
PRUNED = "pruned.json"
NOTED_JOB = "dora.json"
STACKS = "stacks.txt"
MEETING = "meeting.json"
READS = "reads.jsonl"
WORKSPACE_READY = "workspace.ready"
STEPS = "steps.jsonl"
METRIC_LINES = "metrics.jsonl"
CURSORS = "followed.json"
HISTORY_BEFORE = "history.before.json"
MEDIA = "media"
MEDIA_INDEX = "media.jsonl"
RESULT = "result.json"
PREDICTIONS = "predictions.jsonl"

# What Dora leaves in an XP's folder. orch writes the arguments too.
ARGV = ".argv.json"
DORA_CONFIG = ".hydra/config.yaml"
DORA_HYDRA = ".hydra/hydra.yaml"
DORA_JOB = "job.json"
DORA_JOB_PICKLE = "job.pkl"

BOOKKEEPING = frozenset(
    {IDENTITY, CONFIG, CONFIG_BESIDE_DORA, HISTORY_SIDECAR, ARGV}
    | {DRIFT, INPUTS, KEPT, COMMITTED, NUMBERING, ANSWERS, ANNOTATIONS, ATTEMPTS}
)
"""What orch keeps about any XP. Everything else in its folder is a result, or the user's own."""
ATTEMPT_RESULTS = (STEPS, MEDIA_INDEX, MEDIA, RESULT, PREDICTIONS)

_TRUSTED_WHEN_MISSING = frozenset({IDENTITY, DRIFT, ARGV, DORA_JOB})
"""Files that are often missing, where a second look past the cache would slow every command.

Missing one for a minute does no harm. Drift only marks a table, and whoever creates an XP or
finds its state calls `XP.look_again` before believing that it has no identity.
"""


def read(folder: Path | str, name: str, kind: type[T]) -> T | None:
    """Return a record of an XP or an attempt, or None if there is no such file."""
    return records.read(f"{folder}/{name}", kind, name in _TRUSTED_WHEN_MISSING)


def peek(folder: Path | str, name: str, kind: type[T]) -> T | None:
    """Return a record as `read` does, but trust the cache that it is missing.

    This is for jobs that are still queued, of which there can be thousands. What is missed here
    must be read again before a job counts as ended.
    """
    return records.read(f"{folder}/{name}", kind, trust_cache=True)


def read_json(folder: Path | str, name: str) -> Any:
    """Return the value of a plain JSON file of an XP, or None if there is no such file."""
    return records.read_json(f"{folder}/{name}", name in _TRUSTED_WHEN_MISSING)
