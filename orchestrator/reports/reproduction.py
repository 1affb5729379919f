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
from ..experiment.files import CONFIG
from ..states.ran_with import Code, changes_of_code, changes_of_config, telling_attempt
from ..states.status import Status
from ..text import printable, some


def _escaped(letter: str) -> str:
    if letter in "\\'!" or printable(letter) != letter:
        return "".join(f"\\{byte:03o}" for byte in letter.encode(errors="surrogateescape"))
    return letter


def quote(word: str) -> str:
    """One word of a shell that is safe to print, too. Control characters take the $'...' of bash and zsh."""
    if printable(word) != word:
        with suppress(UnicodeEncodeError):
            return f"$'{''.join(map(_escaped, word))}'"
    quoted = shlex.quote(printable(word))
    return (
        f"'{quoted}'" if quoted.startswith("=") else quoted
    )  # To zsh, =word is the path of a command.


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def _project_options(status: Status, attempt: Attempt | None) -> list[str]:
    """A folder can hold several Dora packages, and the package can be installed elsewhere."""
    if attempt is None or not capabilities_of(attempt.spec).runs_worker:
        package, module = os.environ.get("DORA_PACKAGE"), os.environ.get("DORA_MAIN_MODULE")
    elif status.xp.config_path.name != CONFIG and (main := attempt.spec.main or "").endswith(
        ":main"
    ):
        package, _, module = main.removesuffix(":main").rpartition(".")
        module = module if package else None
    else:
        return []
    options = ["-P", package] if package else []
    return [*options, "--main-module", module] if module and module != "train" else options


def _command(status: Status, attempt: Attempt | None) -> list[str]:
    command, overrides = ["run"], status.overrides
    if attempt:
        spec = attempt.spec
        overrides = spec.own_overrides if spec.kind == TRAIN else spec.overrides
        if capabilities_of(spec).is_queued:
            gpus = spec.resources.get("gpus")
            command = ["launch", *(["--gpus", str(gpus)] if isinstance(gpus, int) else [])]
        else:
            with suppress(RecordError):
                if (heartbeat := attempt.heartbeat()) and heartbeat.ranks > 1:
                    command += ["--nproc-per-node", str(heartbeat.ranks)]
        command += ["--on-drift", "keep"] * bool(spec.kept or status.drift)
    dashes = ["--"] * any(word.startswith("-") for word in overrides)
    return ["orch", *_project_options(status, attempt), *command, *dashes, *overrides]


def _checkout(code: Code) -> list[list[str]]:
    if not code.commit:
        return []
    up = "/".join(
        ".." for _ in PurePosixPath(code.folder or ".").parts
    )  # Below the top, git would skip the patch.
    applying = [["git", *(["-C", up] if up else []), "apply", str(code.diff)]] if code.diff else []
    return [["git", "checkout", "--detach", code.commit], *applying]


def reproduce(status: Status) -> list[str]:
    """Lines of one shell command, which stops at the first step that fails. Empty if the overrides aren't known."""
    attempt = telling_attempt(status)
    if attempt and attempt.spec.task:  # The XP only stands for a checkpoint from elsewhere.
        return []
    try:
        if attempt is None and status.xp.stored_identity() is None and status.folder.exists():
            return []
        command = _command(status, attempt)
    except RecordError:
        return []
    root = attempt.spec.project if attempt else ""
    steps = [*([["cd", root]] if root else []), *_checkout(Code.of(attempt))]
    return [*(f"{join(step)} &&" for step in steps), join(command)]


def _code_warnings(code: Code) -> list[str]:
    if not code.commit:
        kept = code.snapshot and code.snapshot.is_dir()
        where = " The code that it ran is in its snapshot." if kept else ""
        return [f"No commit was recorded, so this runs the project as it is now.{where}"]
    if code.gap:
        return [f"The commit is not all of its code: {code.gap}."]
    return [f"The diff lacks the changes to {some(code.omitted)}."] if code.omitted else []


def reproduction_warnings(status: Status) -> list[str]:
    if (attempt := telling_attempt(status)) is None:
        return _code_warnings(Code()) if status.epoch else []
    spec = attempt.spec
    warnings = [*_code_warnings(Code.of(attempt)), *filter(None, [changes_of_code(status)])]
    warnings += changes_of_config(status)
    if spec.kept:
        warnings.append(
            f"It ran with older defaults than its code had for {some(spec.kept)}. Only its own folder has those: "
            "after --clear or in another ORCH_DIR, the same signature trains with the newer ones."
        )
    if since := {
        key: change
        for key, change in status.drift.items()
        if key not in spec.kept and "cause" not in change
    }:
        warnings.append(
            f"The defaults have drifted since: {describe(since)}. With today's config files, after --clear or in "
            "another ORCH_DIR, the same signature trains with the new values."
        )
    if reading := [word.partition("=")[0] for word in spec.overrides if "${oc.env:" in word]:
        warnings.append(f"The environment must give {some(reading)} the same value as it did then.")
    return warnings
