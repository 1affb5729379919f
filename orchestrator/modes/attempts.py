"""A mode as an attempt of an XP: in the foreground, or through a back end like any other job."""

import dataclasses
import os
import sys
import time
from contextlib import nullcontext, suppress

from ..backends.base import Backend
from ..backends.foreground import Foreground
from ..backends.registry import get_backend
from ..config.composed import FixedComposed
from ..config.hydra_section import as_in_attempt
from ..config.layout import DEGREES
from ..config.resources import Resources, check_resources
from ..config.settings import Settings, load_settings
from ..errors import UsageError
from ..experiment.attempt import EVAL, TRAIN, Attempt
from ..experiment.config import Config, overlay, to_dictconfig
from ..experiment.state import State
from ..grid import torchrun_options
from ..grid.foreground import execute_here
from ..grid.launching import LaunchMaker
from ..grid.recipe_checks import RecipeChecks
from ..grid.watcher import Watcher
from ..project.clusters import Profile, resolve_resources
from ..scheduling.claims import claim, new_token
from ..scheduling.expand import Declared, expand
from ..scheduling.options import SubmitOptions
from ..scheduling.reconciler import Reconciler
from ..scheduling.resuming import CodeVersion
from ..scheduling.stopping import require_known, wait_until_stopped
from ..scheduling.wanted import WantedMode
from ..states.logs import read_logs
from ..states.status import Status, observe_one
from ..text import say
from ..worker.signals import StopFlag
from .request import ModeRequest


def _layout_changes(settings: Settings, ranks: int) -> Config:
    """Changes to `parallel`. The degrees stay if they can, since the model may need them."""
    layout = settings.parallel
    changes: Config = {}
    if layout.rank_problems(ranks):
        changes = dict.fromkeys(DEGREES, 1)
    data_ranks = ranks if changes else ranks // layout.replica_ranks
    batch_size = settings.dataset.batch_size_of(TRAIN)
    if layout.micro_batch and batch_size % (data_ranks * layout.micro_batch):
        changes["micro_batch"] = 1
    return changes | {"interleave": 1}


def _config_for_ranks(config: Config, ranks: int, training: Attempt | None) -> Config:
    """The config of the training, fitted to another number of ranks."""
    if ranks > 1 and isinstance(config.get("optim"), dict):
        # Or the batch would have to divide among the parts of an update too.
        config = overlay(config, {"optim": {"grad_accumulation": 1}})
    if isinstance(config.get("parallel"), dict):
        settings = load_settings(to_dictconfig(as_in_attempt(config, training)))
        config = overlay(config, {"parallel": _layout_changes(settings, ranks)})
    load_settings(to_dictconfig(as_in_attempt(config, training))).check_ranks(ranks)
    return config


def _wanted(request: ModeRequest, resources: Resources, ranks: int) -> WantedMode:
    """The request as scheduling takes it. The XP exists afterwards."""
    task, subject = request.task, request.subject
    if ranks > 1 and task.mode != EVAL:
        raise UsageError(
            f"`orch {task.mode}` runs on one process, and this job would have {ranks}. "
            "Use --gpus 1 or 0."
        )
    config = _config_for_ranks(request.config, ranks, subject.xp.latest())
    identity = subject.stand_in or subject.xp.identity
    stored = FixedComposed(identity.overrides, identity.delta, config, config)
    RecipeChecks(request.project).require_ranks(stored, ranks)
    subject.create_stand_in()
    return WantedMode(subject.xp, stored, None, resources, own=subject.xp, task=task)


def _training_resources(request: ModeRequest, backend: Backend) -> Resources:
    """What the XP trained with. A grid's own settings are on record only with the job."""
    xp = request.subject.xp
    training = xp.latest()
    if training and backend.was_sent(training):
        return check_resources(training.spec.resources)
    if training:
        with suppress(UsageError):  # Its overrides may not fit today's config.
            return expand(request.project, [Declared(xp.overrides())], {})[0].resources
    return expand(request.project, [Declared([])], {})[0].resources


def _resources(request: ModeRequest, backend: Backend) -> Resources:
    """The resources of the training, for one rank unless more are asked for."""
    base = _training_resources(request, backend)
    base = dataclasses.replace(
        base.unpacked(), gpus=min(1, base.gpus), nodes=None, tasks_per_node=None, dependents=0
    )
    profile = Profile(partitions=request.project.profile.partitions)  # The rest is in `base`.
    return resolve_resources(vars(base), profile, request.slurm, request.project.root)


def _job_text(status: Status) -> str:
    return f"job {status.job_id}" if status.job_id else status.kind


def _follow(watcher: Watcher, status: Status) -> Status:
    """Show the job's log until it ends."""
    first = status.attempt.number if status.attempt else 1
    try:
        log = read_logs(status, follow=True, refresh=lambda: watcher.tend([0])[0], first=first)
        for text in log:
            print(text, end="", flush=True, file=sys.stderr)
    except KeyboardInterrupt:
        say(
            "Detached; the job goes on. The same command follows it again, and "
            f"`orch cancel {status.job_id or status.sig}` stops it."
        )
        raise
    return watcher.reconciler.observe()[0]


def submit(request: ModeRequest) -> Status:
    """Submit a job, unless an equal request has a live one, and follow it if asked to.

    A request whose job has ended runs again, since there may be newer weights.
    """
    project, task = request.project, request.task
    backend = get_backend(project, request.options.backend)
    resources = _resources(request, backend)
    wanted = _wanted(request, resources, backend.ranks(resources))
    if request.own_code and request.own_code.spec:
        wanted.own_code = CodeVersion.of(request.own_code.spec)
    name = f"{task.mode}-{wanted.xp.sig}"
    options = SubmitOptions(backend=backend.name, retry=True, replace_done=True)
    reconciler = Reconciler(project, name, [wanted], options, tell=lambda message: None)
    watcher = Watcher(LaunchMaker(reconciler))
    is_new = bool(watcher.apply())
    reconciler.tell = say
    [status] = reconciler.observe()
    what = f"the {task.noun} of XP {status.sig}"
    if status.is_waiting:
        say(f"Not yet submitted: {what} is {status.reason}. It goes in once there is room.")
    elif is_new:
        say(f"Submitted {what} to {backend.name}: {_job_text(status)}.")
    else:
        say(f"Nothing to submit: {what} is already {status.state}, as {_job_text(status)}.")
    return _follow(watcher, status) if request.options.wait else status


def _local_ranks(distributed: bool | int) -> tuple[list[str] | None, int]:
    """The options that start ranks on this machine, if any are needed, and how many there are."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError(
            "`orch eval` starts its own ranks, and WORLD_SIZE is set. "
            "Run it once, with -d or --gpus."
        )
    options: dict[str, str | None] = {}
    if distributed is not True:
        if distributed is False or distributed == 1:
            return None, 1
        options["--nproc-per-node"] = str(distributed)
    arguments, ranks, _ = torchrun_options.complete(options)
    return arguments, ranks


def _claim_for_foreground(request: ModeRequest, wanted: WantedMode, code: CodeVersion) -> Attempt:
    """Claim the next attempt. Raises if an equal request is still at work."""
    project = request.project
    while True:
        status = observe_one(project.store, wanted.xp, wanted.kind)
        require_known([status])
        if status.state in (State.PENDING, State.RUNNING, State.UNKNOWN):
            reason = f" ({status.reason})" if status.reason else ""
            raise UsageError(
                f"The same {request.task.noun} of XP {status.sig} is {status.state} "
                f"already{reason}, as {_job_text(status)}. "
                f"Follow it with `orch logs -f {status.sig} --stage {status.kind}`."
            )
        if status.live:
            wait_until_stopped(project.store, [status])
        if attempt := claim(project, wanted, status.attempt, Foreground(), new_token(), code=code):
            return attempt
        time.sleep(0.05)


def run_in_foreground(request: ModeRequest, distributed: bool | int) -> Status:
    """Run an attempt in this process, or on ranks that it starts."""
    project, own_code = request.project, request.own_code
    rank_options, ranks = _local_ranks(distributed)
    wanted = _wanted(request, Resources(), ranks)
    if request.snapshot_to_import() and own_code and own_code.spec:
        code = CodeVersion.of(own_code.spec)
    else:
        code = CodeVersion.today(project, snapshot=False)
    attempt = _claim_for_foreground(request, wanted, code)
    stop = StopFlag()
    # In this process there is nothing to save, so Ctrl-C may interrupt it anywhere.
    with nullcontext() if rank_options is None else stop.listening():
        execute_here(project, attempt, wanted.resources, rank_options, stop)
    return observe_one(project.store, wanted.xp, wanted.kind)
