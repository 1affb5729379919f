"""What the records of an XP folder name, and which XPs are in use.

A record that can't be read may name anything, so each is noted under what it puts in doubt.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from ..backends.registry import capabilities_of, get_source
from ..config.hydra_section import as_in_attempt
from ..errors import OrchError, RecordError, UsageError
from ..experiment import files
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.config import Config, from_yaml, leaves, to_dictconfig
from ..experiment.edges import XP_PATH
from ..experiment.owners import other_owner_of_file
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..project.paths import data_path
from ..project.project import Project
from ..scheduling.launches import LAUNCH_RECORD, Launch
from ..states.observation import needs_asking
from ..states.status import Status, observe
from ..util import records

SOURCE_KEYS = ("continue_from", "resume_from")
_HAS_SOURCE = re.compile(r"(?:continue|resume)_from(?!: null$)", re.MULTILINE)

UNREADABLE = (RecordError, OSError, YAMLError, ValueError, TypeError, AttributeError)
"""What reading a record can raise, also one that parses but has values of the wrong types."""


def resolve_setting(config: Config, key: str, value: Any) -> Any:
    """A stored value, resolved here and now. Raises ValueError if it can't be."""
    if "${" not in str(value):
        return value
    try:
        return OmegaConf.select(to_dictconfig(config), key, throw_on_missing=True)
    except (OmegaConfBaseException, UsageError):
        raise ValueError(f"{key} is {value}, which can't be resolved here") from None


def read_attempts(xp: XP) -> list[Attempt]:
    """All of an XP's attempts. Raises RecordError if any has a record that isn't orch's."""
    attempts = xp.attempts()
    read = {attempt.folder.name for attempt in attempts}
    for name in set(records.names_in(xp.folder / files.ATTEMPTS)) - read:
        path = xp.folder / files.ATTEMPTS / name / files.SPEC
        if path.exists() and not Attempt.read(path.parent):
            raise RecordError(f"{path} can't be read: it is not a record of orch")
    return attempts


@dataclass
class Survey:
    """What one reading of all the records found."""

    project: Project
    sigs: set[str]
    attempts: dict[str, list[Attempt]] = field(default_factory=dict)
    only_dora_ran: set[str] = field(default_factory=set)
    """XPs that only Dora has run. `dora run` leaves no sign of life, so they may be in use."""
    damaged: dict[str, str] = field(default_factory=dict)
    """XPs with a record that can't be read, and what is wrong."""
    members: dict[str, set[str]] = field(default_factory=dict)
    """The XPs of each recorded grid."""
    children: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each XP, the others that continue or resume from it, or have waited for it."""
    users: dict[Path, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each snapshot, provenance and submission folder, the XPs whose attempts name it."""
    unread_attempts: list[str] = field(default_factory=list)
    """What is wrong with records that may name any XP, snapshot or submission."""
    unread_sources: list[str] = field(default_factory=list)
    """The same for those that may continue from any XP."""
    unread_grids: list[str] = field(default_factory=list)
    """The same for grids, which may hold any XP."""
    unread_users: dict[str, str] = field(default_factory=dict)
    """Replaced results and others' private XPs, which may use any snapshot but name no XP."""

    def grids_of(self, sig: str, but: Collection[str] = ()) -> list[str]:
        return [grid for grid, sigs in self.members.items() if sig in sigs and grid not in but]


def _xps_meant_by(survey: Survey, source: str, attempt: Attempt | None) -> set[str]:
    """The XPs that a value of `continue_from` may mean. A path means each that it goes through."""
    project = survey.project
    paths = [data_path(source, project.root, project.profile.paths)]
    if attempt:
        paths.append(data_path(source, Path(attempt.spec.project), attempt.spec.paths))
    steps = [Path(os.path.realpath(step)) for path in paths for step in (path, *path.parents)]
    named = survey.sigs & {part for path in (*paths, *steps) for part in path.parts}
    word = source.removeprefix("//sig/").lower()
    if word not in survey.sigs and re.fullmatch("[0-9a-f]+", word):
        named |= {sig for sig in survey.sigs if sig.startswith(word)}
    return named | (survey.sigs & {word})


def _loaded_checkpoint(attempt: Attempt | None) -> str | None:
    with suppress(*UNREADABLE):
        if attempt and (heartbeat := attempt.heartbeat()) and heartbeat.loaded:
            return heartbeat.loaded["checkpoint"]
    return None


def _note_sources(survey: Survey, xp: XP, config: Config, attempt: Attempt | None) -> None:
    """Note the XPs that a config continues or resumes from."""
    for key, value in leaves(config):
        if key.rpartition(".")[2] not in SOURCE_KEYS or not value:
            continue
        loaded = _loaded_checkpoint(attempt)
        sources = [*value, loaded] if isinstance(value, list) else [value, loaded]
        doubt = None
        if "oc.env" in str(value) and attempt and not attempt.has_exit_record():
            # The value that the variable had where the job was submitted is written nowhere.
            doubt = f"{key} is {value}, which its job reads from its own environment"
        try:
            sources.append(resolve_setting(as_in_attempt(config, attempt), key, value))
        except ValueError as error:
            doubt = str(error)
        if doubt and not loaded and not _xps_meant_by(survey, str(value), attempt):
            survey.unread_sources.append(f"in XP {xp.sig}, {doubt}")
        for source in filter(None, sources):
            for sig in _xps_meant_by(survey, str(source), attempt) - {xp.sig}:
                survey.children[sig].add(xp.sig)


def _note_uses(survey: Survey, xp: XP, attempts: list[Attempt]) -> None:
    """Note the folders that attempts name. Ended ones count: evaluations run their code."""
    store = survey.project.store
    for attempt in attempts:
        spec = attempt.spec
        survey.users[store.submission(spec.token)].add(xp.sig)
        for snapshot in filter(None, (spec.snapshot, spec.code_copy)):
            survey.users[store.snapshot(snapshot)].add(xp.sig)
        if spec.provenance:
            survey.users[store.provenance(spec.provenance)].add(xp.sig)


def _note_attempts(survey: Survey, xp: XP) -> None:
    attempts = read_attempts(xp)
    _note_uses(survey, xp, attempts)
    for attempt in attempts:
        for sig in set(attempt.spec.needed_sigs) - {xp.sig}:
            survey.children[sig].add(xp.sig)
        if _HAS_SOURCE.search(attempt.spec.config):
            _note_sources(survey, xp, from_yaml(attempt.spec.config), attempt)
    survey.attempts[xp.sig] = attempts


def _note_unstarted(survey: Survey, xp: XP) -> None:
    """Note the sources of an XP without attempts, from its frozen config and its overrides."""
    _note_sources(survey, xp, xp.frozen_config() or {}, None)
    identity = xp.stored_identity()
    overrides = identity.overrides if identity else records.read_json(xp.folder / files.ARGV)
    for override in overrides or []:
        for sig in set(XP_PATH.findall(override)) - {xp.sig}:
            survey.children[sig].add(xp.sig)
        key, _, value = override.lstrip("+").partition("=")
        if key in SOURCE_KEYS and "${" not in value:
            _note_sources(survey, xp, {key: value.strip("\"'")}, None)


def _read_other_records(survey: Survey, xp: XP) -> None:
    """Read the records that name nothing, to raise if one is damaged."""
    if xp.stored_identity() is None:
        raise RecordError(f"{xp.folder} has no xp.json, so orch didn't make it")
    attempts = survey.attempts[xp.sig]
    orch_ran_it = any(attempt.number and attempt.was_submitted() for attempt in attempts)
    if not orch_ran_it and (xp.has_run() or not xp.identity.digest):
        survey.only_dora_ran.add(xp.sig)
    xp.frozen_config()
    xp.history()
    for attempt in attempts:
        attempt.heartbeat()
        attempt.exit_record()
        attempt.cancellation()


def _cause(error: Exception, folder: Path) -> str:
    if isinstance(error, RecordError):
        return str(error)
    return f"a record in {folder} can't be read: {error}"


def _note_xp(survey: Survey, xp: XP) -> None:
    doubts = survey.unread_attempts  # Where a failure of the next step is noted.
    try:
        _note_attempts(survey, xp)
        doubts = survey.unread_sources
        if not any(attempt.number for attempt in survey.attempts[xp.sig]):
            _note_unstarted(survey, xp)
        doubts = []  # The other records name nothing, so they put only this XP in doubt.
        _read_other_records(survey, xp)
    except UNREADABLE as error:
        survey.damaged[xp.sig] = _cause(error, xp.folder)
        if other_owner_of_file(xp.folder) and not os.access(xp.folder, os.R_OK | os.X_OK):
            survey.unread_users[xp.sig] = survey.damaged[xp.sig]
        else:
            doubts.append(survey.damaged[xp.sig])


def _members(store: Store, grid: str) -> set[str]:
    membership = store.membership(grid)
    if membership is None or not isinstance(membership.sigs, list):
        raise RecordError(
            f"{store.folder / 'grids' / grid}.json can't be read: it is not a list of XPs"
        )
    return set(membership.sigs)


def replaced_xps(store: Store) -> list[XP]:
    """The old results that `--on-stale redo` set aside. The `sig` of each is its folder's name."""
    folder = store.folder / "replaced"
    paths = [folder / name for name in sorted(records.names_in(folder))]
    return [XP(path) for path in paths if path.is_dir()]


def _note_launches(survey: Survey) -> None:
    """Note the code that anybody's launches have yet to give to the XPs that they decide on."""
    store = survey.project.store
    for path in store.launches().parent.glob(f"*/*/{LAUNCH_RECORD}"):
        name = f"the grid {path.parent.name}"
        try:
            launch = records.read(path, Launch)
        except RecordError as error:
            survey.unread_users[name] = str(error)
            continue
        code = launch.code if launch and launch.code else {}
        if snapshot := code.get("snapshot"):
            survey.users[store.snapshot(snapshot)].add(name)
        if provenance := code.get("provenance"):
            survey.users[store.provenance(provenance)].add(name)


def take_survey(project: Project, hidden: Collection[str] = ()) -> Survey:
    """Read all the records, without asking any back end.

    Args:
        hidden: XPs that were set aside, and that others may still name.
    """
    store = project.store
    sigs = store.sigs()
    survey = Survey(project, {*sigs, *hidden})
    _note_launches(survey)  # First, since a launch goes once its XPs are on record.
    for sig in sigs:
        _note_xp(survey, store.xp(sig))
    # After the others, so that an XP which is replaced meanwhile is seen at least once.
    for xp in replaced_xps(store):
        try:
            _note_uses(survey, xp, read_attempts(xp))
        except UNREADABLE as error:
            survey.unread_users[xp.sig] = _cause(error, xp.folder)
    for grid in store.grid_names():
        try:
            survey.members[grid] = _members(store, grid)
        except UNREADABLE as error:
            survey.unread_grids.append(_cause(error, store.folder / "grids"))
    return survey


def find_busy(survey: Survey) -> dict[str, str]:
    """The XPs that a job holds or may hold, or whose records can't tell, each with the reason."""
    store = survey.project.store
    xps_and_kinds = [
        (store.xp(sig), kind)
        for sig, attempts in survey.attempts.items()
        if sig not in survey.damaged
        for kind in sorted({attempt.spec.kind for attempt in attempts})
    ]
    statuses = observe(store, xps_and_kinds)
    busy = {status.sig: why for status in statuses if (why := _why_busy(status))}
    busy |= dict.fromkeys(survey.only_dora_ran, "Dora made it, and may be running it")
    seem_idle = [status for status in statuses if status.sig not in busy]
    return _unconfirmed(store, seem_idle) | busy | survey.damaged


def _why_busy(status: Status) -> str | None:
    if status.state == State.UNKNOWN:
        return f"its state is unknown: {status.reason}"
    if status.state in (State.PENDING, State.RUNNING):
        subject = "it" if status.kind == TRAIN else f"its {status.kind} job"
        return f"{subject} is {status.state}"
    if status.live:
        return "its job is still ending"
    if status.state in (State.NEW, State.WAITING) and status.attempt:
        return "it waits to be submitted"
    return None


def _unconfirmed(store: Store, statuses: list[Status]) -> dict[str, str]:
    """The XPs whose job a scheduler may still hold, or requeue, after its exit record.

    `observe` trusts the record when the scheduler can't be asked, which is enough to show a state
    but not to delete.
    """
    by_backend = defaultdict(list)
    for status in statuses:
        attempt = status.attempt
        if attempt is None or not capabilities_of(attempt.spec).requeues_unasked:
            continue
        if needs_asking(attempt, status.exit_record):
            by_backend[attempt.spec.backend].append(attempt)
    reasons: dict[str, str] = {}
    for name, attempts in by_backend.items():
        try:
            source = get_source(name, store)
            here, jobs = source.place(), source.states(attempts)
        except OrchError as error:
            reason = f"{name.capitalize()} may still hold its job: {error}"
            reasons |= {attempt.xp_folder.name: reason for attempt in attempts}
            continue
        for attempt, job in zip(attempts, jobs, strict=True):
            place = attempt.spec.place
            if place != here or (job and job.is_live):
                reasons[attempt.xp_folder.name] = f"the cluster {place} may still hold its job"
    return reasons
