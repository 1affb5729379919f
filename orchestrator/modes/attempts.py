"""A mode as an attempt of an XP: in the foreground, or through a back end like any other job."""

import dataclasses
import os
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..backends.base import Backend
from ..backends.foreground import Foreground
from ..backends.job_spec import JobSpec
from ..backends.registry import get_backend
from ..config.composed import Composed
from ..config.layout import DEGREES
from ..config.resources import Resources, check_resources
from ..config.settings import Settings, load_settings
from ..errors import UsageError
from ..experiment.attempt import EVAL, TRAIN
from ..experiment.config import Config, overlay, resolved, to_dictconfig
from ..experiment.state import State
from ..experiment.task import Task
from ..grid import torchrun_options
from ..grid.recipe_checks import RecipeChecks
from ..project.clusters import Profile, resolve_resources
from ..project.project import Project
from ..scheduling.claims import claim, new_token
from ..scheduling.expand import Declared, expand
from ..scheduling.options import SubmitOptions
from ..scheduling.reconciler import Reconciler
from ..scheduling.resuming import CodeVersion
from ..scheduling.stopping import require_known, wait_until_stopped
from ..scheduling.wanted import WantedMode
from ..scheduling.watcher import Watcher
from ..states.logs import read_logs
from ..states.staleness import OwnCode
from ..states.status import Status, observe_one
from ..text import say
from ..worker.execute import execute
from ..worker.own_code import importing_from
from ..worker.ranks import run_ranks
from ..worker.signals import StopFlag
from .subject import Subject


class _AsStored(Composed):
    """An XP as its records have it, whatever the project's files say now."""

    def __init__(self, overrides: list[str], delta: list[list[Any]], config: Config) -> None:
        self.overrides, self.delta, self._config = overrides, delta, config

    config = frozen = property(lambda self: self._config)
    choices = property(lambda self: {})

    def resolved(self, keys: Collection[str]) -> Config:
        cfg = to_dictconfig(self._config)
        return {key: resolved(cfg, key) for key in keys if key in cfg}


def _layout_on(settings: Settings, ranks: int) -> Config:
    """Changes to the layout that trained. It is kept where the ranks allow, since the model may need it to fit."""
    layout = settings.parallel
    changes: Config = dict.fromkeys(DEGREES, 1) if layout.rank_problems(ranks) else {}
    data_ranks = ranks if changes else ranks // layout.replica_ranks
    if (
        settings.dataset.batch_size_of(TRAIN) % (data_ranks * (layout.micro_batch or 1))
        and layout.micro_batch
    ):
        changes["micro_batch"] = 1
    return changes | {"interleave": 1}


def _wanted(
    project: Project, subject: Subject, task: Task, config: Config, resources: Resources, ranks: int
) -> WantedMode:
    if ranks > 1 and task.mode != EVAL:
        raise UsageError(
            f"`orch {task.mode}` runs on one process, and this job would have {ranks}. Use --gpus 1 or 0."
        )
    if ranks > 1 and isinstance(
        config.get("optim"), dict
    ):  # Or the batch would have to divide among its parts too.
        config = overlay(config, {"optim": {"grad_accumulation": 1}})
    if isinstance(config.get("parallel"), dict):
        config = overlay(
            config, {"parallel": _layout_on(load_settings(to_dictconfig(config)), ranks)}
        )
    load_settings(to_dictconfig(config)).check_ranks(ranks)
    xp = subject.xp
    identity = subject.stand_in or xp.identity
    stored = _AsStored(identity.overrides, identity.delta, config)
    RecipeChecks(project).require_ranks(stored, ranks)
    return WantedMode(xp, stored, None, resources, own=xp, task=task)


def _trained_with(project: Project, subject: Subject, backend: Backend) -> Resources:
    """A grid's own settings, such as its partition, are only on record with the job that trained."""
    trained = subject.xp.latest()
    if trained and backend.was_sent(trained):
        return check_resources(trained.spec.resources)
    with suppress(UsageError):
        return expand(project, [Declared(subject.xp.overrides() if trained else [])], {})[
            0
        ].resources
    return expand(project, [Declared([])], {})[0].resources


def _resources(
    project: Project, subject: Subject, backend: Backend, asked: Mapping[str, Any]
) -> Resources:
    """Those of the training, for one rank unless more are asked for."""
    base = _trained_with(project, subject, backend)
    base = dataclasses.replace(
        base, gpus=min(1, base.gpus), nodes=None, tasks_per_node=None, dependents=0
    )
    profile = Profile(partitions=project.profile.partitions)  # The rest of it is in `base`.
    return resolve_resources(vars(base), profile, asked, project.root)


def job_text(status: Status) -> str:
    return f"job {status.job_id}" if status.job_id else status.kind


def _follow(reconciler: Reconciler, status: Status) -> Status:
    watcher = Watcher(reconciler)
    first = status.attempt.number if status.attempt else 1
    try:
        for text in read_logs(
            status, follow=True, refresh=lambda: watcher.tend([0])[0], first=first
        ):
            print(text, end="", flush=True, file=sys.stderr)
    except KeyboardInterrupt:
        stop = status.job_id or status.sig
        say(
            f"Detached; the job goes on. The same command follows it again, and `orch cancel {stop}` stops it."
        )
        raise
    return reconciler.observe()[0]


def submit(
    project: Project,
    subject: Subject,
    task: Task,
    config: Config,
    own: OwnCode | None,
    backend_name: str | None,
    slurm: Mapping[str, Any],
    wait: bool,
) -> Status:
    """A request that has a job is left to it. One whose job has ended runs again: there may be newer weights."""
    backend = get_backend(project, backend_name)
    resources = _resources(project, subject, backend, slurm)
    wanted = _wanted(project, subject, task, config, resources, backend.ranks(resources))
    wanted.own_code = CodeVersion.of(own.spec) if own and own.spec else None
    subject.create()
    name = f"{task.mode}-{subject.xp.sig}"
    options = SubmitOptions(backend=backend.name, retry=True, replace_done=True)
    reconciler = Reconciler(project, name, [wanted], options, tell=lambda message: None)
    is_new = bool(reconciler.apply())
    reconciler.tell = say
    [status] = reconciler.observe()
    what = f"the {task.noun} of XP {status.sig}"
    if status.is_waiting:
        say(
            f"Not yet submitted: {what} is {status.reason}. orch submits it while it waits, or if you run this again."
        )
    elif is_new:
        say(f"Submitted {what} to {backend.name}: {job_text(status)}.")
    else:
        say(f"Nothing to submit: {what} is already {status.state}, as {job_text(status)}.")
    return _follow(reconciler, status) if wait else status


def _ranks(distributed: bool | int) -> tuple[Sequence[str] | None, int]:
    """torchrun's arguments, if it is needed."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError(
            "`orch eval` starts its own ranks, and WORLD_SIZE is set. Run it once, with -d or --gpus."
        )
    if distributed is False or (distributed is not True and distributed == 1):
        return None, 1
    arguments, ranks, _ = torchrun_options.complete(
        {} if distributed is True else {"--nproc-per-node": str(distributed)}
    )
    return arguments, ranks


def run_attempt(
    project: Project,
    subject: Subject,
    task: Task,
    config: Config,
    own: OwnCode | None,
    distributed: bool | int,
) -> Status:
    arguments, ranks = _ranks(distributed)
    wanted, store = _wanted(project, subject, task, config, Resources(), ranks), project.store
    subject.create()
    snapshot = own.snapshot_to_import() if own else None
    code = (
        CodeVersion.of(own.spec)
        if own and own.spec and snapshot
        else CodeVersion.today(project, snapshot=False)
    )
    while True:
        status = observe_one(store, wanted.xp, wanted.kind)
        require_known([status])
        if status.state in (State.PENDING, State.RUNNING, State.UNKNOWN):
            raise UsageError(
                f"The same {task.noun} of XP {status.sig} is {status.state} already"
                f"{f' ({status.reason})' if status.reason else ''}, as {job_text(status)}. "
                f"Follow it with `orch logs -f {status.sig} --stage {status.kind}`."
            )
        if status.live:
            wait_until_stopped(store, [status])
        if attempt := claim(project, wanted, status.attempt, Foreground(), new_token(), code=code):
            break
        time.sleep(0.05)
    stop = StopFlag()
    if (
        arguments is None
    ):  # There is nothing to save, so Ctrl-C may interrupt it anywhere, and spare a notebook.
        with importing_from(snapshot, project.root):
            execute(attempt, stop, own_process=False)
    else:
        token = attempt.spec.token
        batch = JobSpec(
            token, wanted.xp.sig, store.submission(token), project.root, wanted.resources, 1
        )
        batch.write_manifest([attempt])
        with stop.listening():
            run_ranks(attempt, batch.folder, list(arguments), stop)
    return observe_one(store, wanted.xp, wanted.kind)
