"""`orch run`: one XP, here and now."""

import itertools
import os
import pwd
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from ..backends.foreground import Foreground
from ..backends.job_spec import JobSpec
from ..backends.local.outside import holding_gpus
from ..backends.registry import capabilities_of
from ..errors import OrchError, RecordError, UsageError
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.owners import other_owner_of_file
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..project.discovery import find_project
from ..project.project import Project
from ..project.shared import overrides_of
from ..scheduling import notes
from ..scheduling.claims import claim, create_xp, new_token
from ..scheduling.identify import (
    drift_error,
    identify,
    remember_drift,
    report_equivalent_xps,
    start_afresh,
    weigh_changes,
)
from ..scheduling.parents import hold_for_parent
from ..scheduling.plan import Rules
from ..scheduling.questions import ask_or_tell, has_terminal
from ..scheduling.redoing import keep_results, set_aside, stale_ancestors, starts_over
from ..scheduling.resuming import Code
from ..scheduling.stopping import clear_xps, confirm_clearing, wait_until_stopped
from ..states.lookup import ProjectLike
from ..states.staleness import Today
from ..states.status import Status, observe_one
from ..text import say
from ..util import records
from ..worker.context import Run
from ..worker.execute import execute, show
from ..worker.own_code import importing_from
from ..worker.ranks import run_ranks
from ..worker.signals import StopFlag
from . import torchrun_options
from .expand import Wanted, expand
from .launcher import Declared
from .recipe_checks import RecipeChecks
from .recipes import ConfigName, as_words, resolve_arguments, without_dashes


def _refusal(status: Status) -> UsageError:
    if status.state == State.UNKNOWN or status.attempt is None:
        return UsageError(
            f"XP {status.sig} wasn't started, since its state is unknown: {status.reason}"
        )
    spec = status.attempt.spec
    process = f"process {spec.launcher['pid']} on {spec.launcher['host']}"
    if not capabilities_of(spec).is_queued:
        holder = f"`orch run` ({process})"
    elif not capabilities_of(spec).runs_worker:
        holder = f"Slurm job {status.job_id}, which Dora submitted"
    elif status.job_id:
        holder = f"{spec.backend} job {status.job_id} on {spec.place}"
    else:
        holder = f"a launcher ({process}) that is submitting it"
    with suppress(KeyError):
        holder += f", of user {pwd.getpwuid(spec.uid).pw_name}"
    return UsageError(
        f"XP {status.sig} is {status.state}, held by {holder}. "
        f"Watch it with `orch logs -f {status.sig}`, or stop it with `orch cancel {status.sig}`."
    )


def _observe(project: Project, wanted: Wanted, rules: Rules) -> Status:
    status = observe_one(project.store, wanted.xp, wanted.kind)
    weigh_changes(project, Today(project), wanted, status, rules)
    status.drift = wanted.shown_drift
    return status


def _settle_stale(
    project: Project, wanted: Wanted, rules: Rules, checks: RecipeChecks, is_shared: bool
) -> None:
    """Carry out `--on-stale`, or set aside a finished result whose drift is accepted."""
    status = _observe(project, wanted, rules)
    if rules.on_stale == "keep" and status.stale:
        keep_results([status])
    elif starts_over(wanted, status, rules):
        if status.state in (State.PENDING, State.RUNNING, State.UNKNOWN):
            raise _refusal(status)
        if is_shared:
            raise UsageError(
                "Commands that share a run can't each start it afresh. Do so with `orch launch`."
            )
        for parent in stale_ancestors(project, Today(project), [wanted], set()):
            raise UsageError(
                f"XP {status.sig} starts from {parent.xp.sig}, which is stale too. Train that again first, with "
                f"`orch run -f {parent.xp.sig} --on-stale redo`, or both with `orch launch`."
            )
        start_afresh(wanted)
        checks.require_best_mode(wanted)
        hold_for_parent(project, wanted, (), ())
        say(notes.starting_over([wanted], dry_run=False))
        set_aside(project, [wanted], [status])


def _await_parent(project: Project, wanted: Wanted) -> None:
    for waited in itertools.count():
        if hold_for_parent(project, wanted, (), ()) is None:
            return
        if not waited:
            say(f"XP {wanted.xp.sig} is waiting for its parent to finish...")
        time.sleep(min(5, 0.2 + waited / 10))


def _acquire(
    project: Project,
    wanted: Wanted,
    rules: Rules,
    meeting: str | None,
    snapshot: bool,
    checks: RecipeChecks,
) -> Attempt | None:
    """Claim an attempt, or join the one that another machine of the same run has claimed. None if it has finished."""
    while True:
        status = _observe(project, wanted, rules)
        attempt = status.attempt
        if (
            status.live
            and attempt
            and meeting
            and attempt.spec.rendezvous == meeting
            and not status.exit_record
        ):
            return attempt
        remember_drift([wanted])
        if error := drift_error([wanted], rules):
            raise error
        if (
            status.state in (State.PENDING, State.RUNNING, State.UNKNOWN)
            and status.reason is not Reason.DORA_LEFT_NO_RECORD
        ):
            raise _refusal(status)
        if status.state == State.COMPLETED and wanted.kind == TRAIN:
            return None
        checks.require_ready(wanted, snapshot)
        if status.live:
            wait_until_stopped(project.store, [status])
        create_xp(project, wanted)
        # Unless the XP's code has changed, the project's is the same, and a debugger can follow it.
        needs_own = wanted.resumption and (wanted.resumption.code_changes or snapshot)
        code = (needs_own and wanted.code) or Code.today(project, snapshot, keep_copy=True)
        accepts = bool(wanted.drift) and rules.on_drift == "accept"
        if claimed := claim(
            project, wanted, attempt, Foreground(), new_token(), 0, accepts, meeting, code
        ):
            for note in notes.on_code([wanted]):
                say(note)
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
    on_stale: str | None = None,
    code: str | None = None,
    snapshot: bool = False,
    yes: bool = True,
    project: ProjectLike = None,
) -> Status | None:
    """Run an XP in this process, or with `distributed` or any `torchrun` option, on several ranks.

    `recipe` is a name, a Python file or a module, and `config` a name or a YAML file.
    Returns its status afterwards. None for `show=true`, and on a machine that only lends ranks to another's run.
    """
    project = find_project(project)
    store, rules = project.store, Rules(retry=True, on_drift=on_drift, on_stale=on_stale, code=code)
    extra, options = torchrun_options.split_arguments(torchrun)
    inherited = overrides_of(project, from_sig) if from_sig is not None else []
    extra = without_dashes(extra, project, torchrun_options.NAMES)
    overrides = resolve_arguments(
        [*as_words(overrides), *extra], config, project, recipe=recipe, inherited=inherited
    )
    checks = RecipeChecks(project)
    [wanted] = expand(project, [Declared(overrides)], {})
    if wanted.settings and wanted.settings.show:
        show(Run(wanted.xp, project.root, project.profile.paths), wanted.composed.config)
        return None
    arguments, ranks, meeting = None, int(os.environ.get("WORLD_SIZE", 1)), None
    checks.require_ranks(wanted.composed, ranks, "-d" if distributed else next(iter(options), None))
    if (
        ranks > 1
    ):  # Something else, such as torchrun itself, has started one of these commands for each rank.
        meeting = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    elif distributed or options or snapshot:
        options = (
            options if distributed or options else {"--nproc-per-node": "1"}
        )  # This process has the live code.
        arguments, ranks, meeting = torchrun_options.complete(options)
    if wanted.settings:
        wanted.settings.check_ranks(ranks)
    identify(project, [wanted])
    if clear:
        if meeting:
            raise UsageError(
                "--clear can't be part of a run that several commands share: each would clear the others'."
            )
        if wanted.kind != TRAIN:
            raise UsageError(
                f"--clear would delete the XP that execute_only={wanted.kind} runs on. Leave it out."
            )
        start_afresh(wanted)
        checks.require_ready(wanted, snapshot)
        hold_for_parent(project, wanted, (), ())
        if records.exists(wanted.xp.folder) and not yes:
            if (held := observe_one(store, wanted.xp)).live and not has_terminal():
                raise UsageError(
                    f"{_refusal(held)} With --yes, --clear stops it and deletes the XP."
                )
            confirm_clearing([held], ask_or_tell)
        clear_xps(store, [wanted.xp])
    else:
        _settle_stale(project, wanted, rules, checks, is_shared=bool(meeting))
        report_equivalent_xps([wanted], say)
    if wanted.damage:
        if (owner := other_owner_of_file(wanted.xp.folder)) and not os.access(
            wanted.xp.folder, os.X_OK
        ):
            raise UsageError(
                f"XP {wanted.xp.sig} is private to {owner}. Ask them to open it, or use another ORCH_DIR."
            )
        raise RecordError(
            f"{wanted.damage}. Mend or restore the file, or use --clear to start XP {wanted.xp.sig} again."
        )
    _await_parent(project, wanted)
    stop = StopFlag()
    with stop.listening(), ExitStack() as stack:
        attempt = _acquire(project, wanted, rules, meeting, snapshot, checks)
        if attempt is None:
            status = _observe(project, wanted, rules)
            flag = "--on-stale redo" if status.stale else "--clear"
            say(
                f"XP {status.sig} has already finished, in {status.folder}. Add {flag} to train it afresh."
            )
            return status
        say(f"XP {wanted.xp.sig}: {wanted.xp.folder}")
        device = (
            wanted.settings.device if wanted.settings else str(wanted.composed.config.get("device"))
        )
        stack.enter_context(holding_gpus(device, ranks, is_shared=bool(meeting)))
        if (
            arguments is None and attempt.spec.snapshot and ranks == 1
        ):  # This process has imported today's code.
            arguments = torchrun_options.complete({"--nproc-per-node": "1"})[0]
        if arguments is None:
            with importing_from(
                store.snapshot(own) if (own := attempt.spec.snapshot) else None, project.root
            ):
                exit_status = execute(attempt, stop, own_process=False)
        else:
            token = attempt.spec.token
            batch = JobSpec(
                token, wanted.xp.sig, store.submission(token), project.root, wanted.resources, 1
            )
            batch.write_manifest([attempt])
            exit_status = run_ranks(attempt, batch.folder, arguments, stop)
    status = _observe(project, wanted, rules)
    if not (
        (status.attempt and status.attempt.spec.token == attempt.spec.token)
        or attempt.exit_record()
    ):
        raise OrchError(
            f"XP {status.sig} was cleared or has a newer attempt, so this run stops without writing."
        )
    return None if meeting and status.live and exit_status == 0 else status
