"""A request to `orch eval`, `predict` or `export`: the options they share, checked and resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.hydra_section import as_in_attempt
from ..config.overrides import key_of
from ..config.settings import load_settings
from ..config.simplification import simplify
from ..config.stored import with_overrides
from ..errors import UsageError
from ..experiment.attempt import EVAL
from ..experiment.config import Config, to_dictconfig, value_at
from ..experiment.task import Task, check_code_choice
from ..project.discovery import find_project
from ..project.project import Project
from ..secrets import revealed
from ..states.lookup import ProjectLike
from ..states.staleness.own_code import OwnCode
from ..text import say, shorten, some
from .subject import Subject, find_subject

_TRAINING_KEYS = ("show", "execute_only", "execute_inplace", "continue_from", "resume_from")


@dataclass(frozen=True, kw_only=True)
class ModeOptions:
    """The keywords that all three modes take. `evaluate` documents them."""

    weights: str | None = None
    code: str | None = None
    overrides: Sequence[str] = ()
    submit: bool = False
    backend: str | None = None
    slurm: Mapping[str, Any] | None = None
    wait: bool = True
    project: ProjectLike = None

    def __post_init__(self) -> None:
        check_code_choice(self.code)


@dataclass
class ModeRequest:
    """All that is needed to carry out a task, here or in a job."""

    project: Project
    options: ModeOptions
    subject: Subject
    task: Task
    config: Config
    """The subject's, with the overrides."""
    slurm: dict[str, Any]
    """The job's settings, from the options and from `slurm.*` overrides."""
    own_code: OwnCode | None
    """The code that trained the XP. None to run today's."""

    @property
    def is_job(self) -> bool:
        """Whether it goes to a back end."""
        options = self.options
        return bool(options.submit or options.backend or self.slurm or not options.wait)

    def snapshot_to_import(self) -> Path | None:
        """Where this process is to import the XP's own code from, if that isn't the project."""
        return self.own_code.snapshot_to_import() if self.own_code else None


def _check_overrides(mode: str, overrides: Sequence[str]) -> None:
    for override in overrides:
        key = key_of(override)
        if key in _TRAINING_KEYS or key.startswith("dora."):
            raise UsageError(f"{shorten(override)} has no meaning for `orch {mode}`. Leave it out.")
        if mode == EVAL and key == "datasource.evaluate":
            raise UsageError(
                f"{shorten(override)}: give the data with --data, so that the result is named "
                "after it."
            )


def _slurm_settings(overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        if "${" in revealed(override):
            raise UsageError(
                f"{shorten(override)} has an interpolation, which a mode's job can't take. "
                "Give the value."
            )
    forced = [f"++{override.lstrip('+')}" for override in overrides]
    return with_overrides({"slurm": {}}, forced)["slurm"]


def _own_code(project: Project, subject: Subject, is_asked_for: bool) -> OwnCode | None:
    own_code = None if subject.stand_in else OwnCode.of(project, subject.xp, is_asked_for)
    if own_code:
        own_code.require("--code today")
        if own_code.differing:
            say(
                f"Using the code that trained XP {subject.xp.sig}, without the changes to "
                f"{some(own_code.differing)}."
            )
    return own_code


def _solver_name(subject: Subject, config: Config, is_overridden: bool) -> str:
    """The class that the config names, or else the one that wrote the checkpoint."""
    target = value_at(config, "solver._target_")
    is_plain = isinstance(target, str) and "${" not in target
    if is_plain and (is_overridden or not subject.has_main):
        return target
    return subject.manifest.solver


def make_request(mode: str, source: object, options: ModeOptions) -> ModeRequest:
    """Find the weights, the code and the config. The mode then fills in the rest of the task."""
    project = find_project(options.project)
    given = options.overrides
    overrides = simplify([given] if isinstance(given, str) else given)
    # Whoever names another class does so because it has moved in today's code.
    names_solver = "solver._target_" in map(key_of, overrides)
    code = options.code or ("today" if names_solver else "own")
    subject = find_subject(source, project, code)
    weights = subject.choose_weights(options.weights)
    own_code = _own_code(project, subject, options.code == "own") if code == "own" else None

    _check_overrides(mode, overrides)
    for_job = [word for word in overrides if key_of(word).partition(".")[0] == "slurm"]
    for_config = [word for word in overrides if word not in for_job]
    config = with_overrides(subject.config, for_config)
    slurm = {**(options.slurm or {}), **_slurm_settings(for_job)}
    # To refuse a bad setting before anything is done.
    load_settings(to_dictconfig(as_in_attempt(config, subject.xp.latest())))

    solver = _solver_name(subject, config, names_solver)
    task = Task(mode, str(subject.source), solver, weights, for_config)
    task.code = "own" if own_code else "today"
    return ModeRequest(project, options, subject, task, config, slurm, own_code)
