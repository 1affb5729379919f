"""The shell lines that run an XP again, and what they can't promise."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from ..backends.registry import capabilities_of
from ..config.drift import describe
from ..errors import RecordError
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.entries import Program
from ..experiment.files import CONFIG
from ..snapshot.provenance import RecordedCode
from ..states.ran_with import changes_of_code, changes_of_config, telling_attempt
from ..states.status import Status
from ..text import printable, some


def _escaped(letter: str) -> str:
    """Write a character for the inside of $'...'."""
    if letter in "\\'!" or printable(letter) != letter:
        return "".join(f"\\{byte:03o}" for byte in letter.encode(errors="surrogateescape"))
    return letter


def _quote(word: str) -> str:
    if printable(word) != word:
        with suppress(UnicodeEncodeError):
            return f"$'{''.join(map(_escaped, word))}'"
    quoted = shlex.quote(printable(word))
    return f"'{quoted}'" if quoted.startswith("=") else quoted  # zsh expands =word to a path.


def join(words: Iterable[str]) -> str:
    """Return a shell's line that is safe to print: control characters take bash's $'...'."""
    return " ".join(map(_quote, words))


def reproduce(status: Status) -> list[str]:
    """Return the lines of one command that stops at a failed step. Empty if it can't be known."""
    attempt = telling_attempt(status)
    if attempt and attempt.spec.task:  # The XP only stands for a checkpoint from elsewhere.
        return []
    try:
        if attempt is None and status.xp.stored_identity() is None and status.folder.exists():
            return []
        command = _orch_command(status, attempt)
    except RecordError:
        return []
    steps = [["cd", attempt.spec.project]] if attempt and attempt.spec.project else []
    steps += _checkout(RecordedCode.of(attempt))
    return [*(f"{join(step)} &&" for step in steps), join(command)]


def _checkout(code: RecordedCode) -> list[list[str]]:
    """Return the git commands that restore the code."""
    if not code.commit:
        return []
    steps = [["git", "checkout", "--detach", code.commit]]
    if code.diff:  # Below the top of the repository, git would skip the patch.
        top = "/".join(".." for _ in PurePosixPath(code.folder or ".").parts)
        git = ["git", "-C", top] if top else ["git"]
        steps.append([*git, "apply", str(code.diff)])
    return steps


def _orch_command(status: Status, attempt: Attempt | None) -> list[str]:
    words, overrides = ["orch", *_project_options(status, attempt)], status.overrides
    if attempt is None:
        words.append("run")
    else:
        spec = attempt.spec
        overrides = spec.own_overrides if spec.kind == TRAIN else spec.overrides
        words += _launch_or_run(attempt)
        if spec.kept or status.drift:
            words += ["--on-drift", "keep"]
    if any(word.startswith("-") for word in overrides):
        words.append("--")
    return [*words, *overrides]


def _launch_or_run(attempt: Attempt) -> list[str]:
    """Return the command that gives as many GPUs or ranks as the attempt had."""
    if capabilities_of(attempt.spec).is_queued:
        gpus = attempt.spec.resources.get("gpus")
        return ["launch", "--gpus", str(gpus)] if isinstance(gpus, int) else ["launch"]
    with suppress(RecordError):
        heartbeat = attempt.heartbeat()
        if heartbeat and heartbeat.ranks > 1:
            return ["run", "--nproc-per-node", str(heartbeat.ranks)]
    return ["run"]


def _project_options(status: Status, attempt: Attempt | None) -> list[str]:
    """Name a Dora project's package: a folder can hold several, or none if it is installed."""
    runs_program = attempt is not None and Program.of_main(attempt.spec.main)
    if attempt is None or runs_program or not capabilities_of(attempt.spec).runs_worker:
        package, module = os.environ.get("DORA_PACKAGE"), os.environ.get("DORA_MAIN_MODULE")
    else:
        main = attempt.spec.main or ""
        if status.xp.config_path.name == CONFIG or not main.endswith(":main"):
            return []
        package, _, module = main.removesuffix(":main").rpartition(".")
        if not package:
            return []
    options = ["-P", package] if package else []
    return [*options, "--main-module", module] if module and module != "train" else options


def reproduction_warnings(status: Status) -> list[str]:
    """Return a sentence for each way in which `reproduce` may give another result."""
    attempt = telling_attempt(status)
    if attempt is None:
        return _code_warnings(RecordedCode()) if status.epoch else []
    spec, warnings = attempt.spec, _code_warnings(RecordedCode.of(attempt))
    if earlier_code := changes_of_code(status):
        warnings.append(earlier_code)
    warnings += changes_of_config(status)
    if spec.kept:
        warnings.append(
            f"It ran with older defaults than its code had for {some(spec.kept)}. Only its own "
            "folder has those: after --clear or in another ORCH_DIR, the same signature trains "
            "with the newer ones."
        )
    drift_since = {
        key: change
        for key, change in status.drift.items()
        if key not in spec.kept and "cause" not in change
    }
    if drift_since:
        warnings.append(
            f"The defaults have drifted since: {describe(drift_since)}. With today's config files, "
            "after --clear or in another ORCH_DIR, the same signature trains with the new values."
        )
    if keys := [word.partition("=")[0] for word in spec.overrides if "${oc.env:" in word]:
        warnings.append(f"The environment must give {some(keys)} the same value as it did then.")
    return warnings


def _code_warnings(code: RecordedCode) -> list[str]:
    if not code.commit:
        has_snapshot = code.snapshot and code.snapshot.is_dir()
        where = " The code that it ran is in its snapshot." if has_snapshot else ""
        return [f"No commit was recorded, so this runs the project as it is now.{where}"]
    if code.gap:
        return [f"The commit is not all of its code: {code.gap}."]
    return [f"The diff lacks the changes to {some(code.omitted)}."] if code.omitted else []
