"""Hydra's own settings outside a job: what `${hydra:...}` gives, and which of them are signed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..experiment import files
from ..experiment.attempt import Attempt
from ..experiment.config import ABSENT, Config, leaves, value_at
from .overrides import literal

CALL = "${hydra:"
UNNAMED_JOB = "app"
_CALL = re.compile(r"(?<!\\)((?:\\\\)*)\$\{ *hydra: *")
_NOT_THE_USERS = ("overrides.", "run.dir", "sweep.", "job.override_dirname", "runtime.c", "mode")
"""What orch sets, or what only repeats the overrides."""


@contextmanager
def without_hydra_config() -> Iterator[None]:
    """Set aside the `HydraConfig` of a job or a sweeper that composes. It isn't the new XP's."""
    from hydra.core.hydra_config import HydraConfig  # The rest of this module needs no Hydra.

    holder = HydraConfig.instance()
    callers, holder.cfg = holder.cfg, None
    try:
        yield
    finally:
        holder.cfg = callers


def job_name_of(main: str | None, config: Config) -> str:
    """Hydra names a job after the module of its function, which may be a solver's."""
    target = main or str(value_at(config, "solver._target_"))
    return [UNNAMED_JOB, *re.split("[.:]", target)][-2]


def _with_references(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_references(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_references(item) for item in value]
    return _CALL.sub(r"\1${hydra.", value) if isinstance(value, str) else value


def with_hydra_section(
    config: Config, section: Config, root: Path, xp_folder: Path | None = None
) -> Config:
    """A config in which `${hydra:...}` resolves as it does in the job, with no Hydra running.

    Args:
        config: The config, unresolved.
        section: What is known of its `hydra` section.
        root: The project's folder.
        xp_folder: The XP's folder. Without it, there is no `runtime.output_dir`.
    """
    output = literal(xp_folder / files.HYDRA_OUTPUT) if xp_folder else "???"
    runtime = section["runtime"] | {"cwd": literal(root), "output_dir": output}
    settings = section | {"runtime": runtime, "run": {"dir": output}}
    return _with_references(config | {"hydra": settings})


def as_in_attempt(config: Config, attempt: Attempt | None) -> Config:
    """`with_hydra_section` for the config of an attempt, by what that has on record."""
    if attempt is None or CALL not in str(config):
        return config
    spec = attempt.spec
    section = {
        "job": {"name": job_name_of(spec.main, config)},
        "runtime": {"choices": spec.choices},
    }
    return with_hydra_section(config, section, Path(spec.project), attempt.xp_folder)


def changed_settings(base: Config, section: Config) -> dict[str, Any]:
    """The settings in which one `hydra` section differs from another, by dotted key."""
    old, new = dict(leaves(base)), dict(leaves(section))
    return {
        key: new.get(key)
        for key in sorted(old.keys() | new.keys())
        if old.get(key, ABSENT) != new.get(key, ABSENT) and new.get(key, old.get(key)) != {}
        if key.startswith("runtime.choices.") or not key.startswith(_NOT_THE_USERS)
    }


def signed_settings(changed: dict[str, Any], frozen: Config) -> dict[str, Any]:
    """Those that change what a job computes: its variables, and what a signed key interpolates."""
    read = re.findall(r"\$\{ *hydra: *([\w./@-]+)", str(frozen))
    prefixes = tuple(f"{key}." for key in ("job.env_set", *read))
    return {
        f"hydra.{key}": value for key, value in changed.items() if f"{key}.".startswith(prefixes)
    }


def settings_of_result(section: Config, frozen: Config) -> dict[str, Any]:
    """The settings whose defaults a result depends on, by dotted key.

    They are the signed ones, and those that choose a job's working folder and its variables.
    """
    job = section["job"]
    readable = section if frozen else {"job": {"env_set": job["env_set"]}}
    settings = signed_settings(changed_settings({}, readable), frozen)
    if job["chdir"]:
        settings["hydra.job.chdir"] = job["chdir"]
    if job["env_copy"]:
        settings["hydra.job.env_copy"] = sorted(job["env_copy"])
    return settings
