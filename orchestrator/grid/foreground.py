"""`orch run`: one XP, here and now."""

import os
import pwd
import time
from collections.abc import Sequence
from contextlib import suppress

from ..backends.base import Batch, State
from ..backends.foreground import Foreground
from ..errors import OrchError, RecordError, UsageError
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.code.provenance import record_provenance
from ..experiment.code.snapshots import take_snapshot
from ..experiment.from_dora.records import DORA, NO_RECORD
from ..experiment.project import Project, find_project
from ..experiment.shared import overrides_of
from ..text import say
from ..tracking.lookup import ProjectLike
from ..tracking.status import Status, observe_one
from ..worker.context import Run
from ..worker.execute import execute, show
from ..worker.ranks import run_ranks
from ..worker.signals import StopFlag
from . import torchrun_options
from .claims import Code, claim, create_xp, new_token
from .expand import Wanted, expand
from .identify import drift_error, identify, remember_drift, report_twins, start_afresh
from .launcher import Declared
from .plan import Rules
from .questions import ask_or_tell, has_terminal
from .recipe_checks import RecipeChecks
from .recipes import ConfigName, as_words, resolve_arguments, without_dashes
from .sources import check_sources
from .stopping import clear_xps, confirm_clearing, wait_until_stopped


def _refusal(status: Status) -> UsageError:
    if status.state == State.UNKNOWN or status.attempt is None:
        return UsageError(f"XP {status.sig} wasn't started, since its state is unknown: {status.reason}")
    request = status.attempt.request
    process = f"process {request.launcher['pid']} on {request.launcher['host']}"
    if request.backend == Foreground.name:
        holder = f"`orch run` ({process})"
    elif request.backend == DORA:
        holder = f"Slurm job {status.job_id}, which Dora submitted"
    elif status.job_id:
        holder = f"{request.backend} job {status.job_id} on {request.place}"
    else:
        holder = f"a launcher ({process}) that is submitting it"
    with suppress(KeyError):
        holder += f", of user {pwd.getpwuid(request.uid).pw_name}"
    return UsageError(
        f"XP {status.sig} is {status.state}, held by {holder}. "
        f"Watch it with `orch logs -f {status.sig}`, or stop it with `orch cancel {status.sig}`."
    )


def _acquire(
    project: Project, wanted: Wanted, rules: Rules, meeting: str | None, snapshot: bool, checks: RecipeChecks
) -> Attempt | None:
    """Claim an attempt, or join the one that another machine of the same run has claimed. None if it has finished."""
    while True:
        status = observe_one(project.store, wanted.xp, wanted.kind)
        attempt = status.attempt
        if status.live and attempt and meeting and attempt.request.rendezvous == meeting and not status.ending:
            return attempt
        if status.state in (State.PENDING, State.RUNNING, State.UNKNOWN) and status.reason != NO_RECORD:
            raise _refusal(status)
        accepts = bool(wanted.drift) and rules.on_drift == "accept"
        if status.state == State.COMPLETED and wanted.kind == TRAIN and not accepts:
            return None
        checks.require_ready(wanted, snapshot)
        if status.live:
            wait_until_stopped(project.store, [status])
        create_xp(project, wanted)
        code = Code(
            take_snapshot(project) if snapshot else None, record_provenance(project), project.main, project.imports
        )
        if claimed := claim(project, wanted, attempt, Foreground(), new_token(), 0, accepts, meeting, code):
            return claimed
        time.sleep(0.05)


def run(
    overrides: Sequence[str] = (),
    *,
    recipe: str | os.PathLike[str] | None = None,
    config: ConfigName = None,
    from_sig: str | None = None,
    distributed: bool = False,
    torchrun: Sequence[str] = (),
    clear: bool = False,
    on_drift: str | None = None,
    snapshot: bool = False,
    yes: bool = True,
    project: ProjectLike = None,
) -> Status | None:
    """Run an XP in this process, or with `distributed` or any `torchrun` option, on several ranks.

    `recipe` is a name, a Python file or a module, and `config` a name or a YAML file.
    Returns its status afterwards. None for `show=true`, and on a machine that only lends ranks to another's run.
    """
    project = find_project(project)
    store, rules = project.store, Rules(on_drift=on_drift)
    extra, options = torchrun_options.split_arguments(torchrun)
    inherited = overrides_of(project, from_sig) if from_sig is not None else []
    extra = without_dashes(extra, project, torchrun_options.NAMES)
    overrides = resolve_arguments([*as_words(overrides), *extra], config, project, recipe=recipe, inherited=inherited)
    composer, checks = project.composer(), RecipeChecks(project)
    [wanted] = expand(composer, [Declared(overrides)], {})
    if wanted.settings and wanted.settings.show:
        show(Run(wanted.xp, project.root, project.profile.paths), wanted.composed.config)
        return None
    arguments, ranks, meeting = None, int(os.environ.get("WORLD_SIZE", 1)), None
    checks.require_ranks(wanted.composed, ranks, "-d" if distributed else next(iter(options), None))
    if ranks > 1:  # Something else, such as torchrun itself, has started one of these commands for each rank.
        meeting = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    elif distributed or options or snapshot:
        options = options if distributed or options else {"--nproc-per-node": "1"}  # This process has the live code.
        arguments, ranks, meeting = torchrun_options.complete(options)
    if wanted.settings:
        wanted.settings.check_ranks(ranks)
        check_sources(project, wanted, set())
    identify(composer, [wanted])
    if clear:
        if meeting:
            raise UsageError(
                "--clear can't be part of a run that several commands share: each would clear the others'."
            )
        if wanted.kind != TRAIN:
            raise UsageError(f"--clear would delete the XP that execute_only={wanted.kind} runs on. Leave it out.")
        checks.require_ready(wanted, snapshot)
        start_afresh(wanted)
        if wanted.xp.folder.exists() and not yes:
            if (held := observe_one(store, wanted.xp)).live and not has_terminal():
                raise UsageError(f"{_refusal(held)} With --yes, --clear stops it and deletes the XP.")
            confirm_clearing([held], ask_or_tell)
        clear_xps(store, [wanted.xp])
    else:
        remember_drift([wanted])
        report_twins([wanted], say)
    if wanted.damage:
        raise RecordError(
            f"{wanted.damage}. Mend or restore the file, or use --clear to start XP {wanted.xp.sig} again."
        )
    if wanted.drift and on_drift is None:
        raise drift_error([wanted])
    stop = StopFlag()
    with stop.listening():
        attempt = _acquire(project, wanted, rules, meeting, snapshot, checks)
        if attempt is None:
            say(f"XP {wanted.xp.sig} has already finished, in {wanted.xp.folder}. Add --clear to train it afresh.")
            return observe_one(store, wanted.xp)
        say(f"XP {wanted.xp.sig}: {wanted.xp.folder}")
        if arguments is None:
            exit_status = execute(attempt, stop, own_process=False)
        else:
            token = attempt.request.token
            batch = Batch(token, wanted.xp.sig, store.submission(token), project.root, wanted.resources, 1)
            batch.write_manifest([attempt])
            exit_status = run_ranks(attempt, batch.folder, arguments, stop)
    status = observe_one(store, wanted.xp, wanted.kind)
    if not ((status.attempt and status.attempt.request.token == attempt.request.token) or attempt.ending()):
        raise OrchError(f"XP {status.sig} was cleared or has a newer attempt, so this run stops without writing.")
    return None if meeting and status.live and exit_status == 0 else status
