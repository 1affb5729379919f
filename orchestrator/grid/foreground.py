"""`orch run`: one XP, in the foreground."""

import itertools
import os
import pwd
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..backends.foreground import Foreground
from ..backends.job_spec import JobSpec
from ..backends.local.outside import holding_gpus
from ..backends.registry import capabilities_of
from ..config.resources import Resources
from ..errors import OrchError, RecordError, UsageError
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.config import ABSENT, leaves
from ..experiment.owners import is_callers, other_owner_of_file
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..project.discovery import find_project
from ..project.project import Project
from ..project.shared import overrides_of
from ..scheduling import notes
from ..scheduling.claims import claim, create_xp, new_token
from ..scheduling.expand import Declared, expand
from ..scheduling.identify import identify, remember_drift, weigh_changes
from ..scheduling.leftovers import tidy_up
from ..scheduling.parents import hold_for_parent
from ..scheduling.questions import ask_or_tell, has_terminal
from ..scheduling.redoing import keep_results, set_aside, stale_ancestors, starts_over
from ..scheduling.resuming import CodeVersion
from ..scheduling.stopping import clear_xps, confirm_clearing, wait_until_stopped
from ..scheduling.wanted import WantedXP
from ..states.lookup import ProjectLike
from ..states.ran_with import telling_attempt
from ..states.staleness.checker import StalenessChecker
from ..states.status import Status, observe_one
from ..text import say
from ..util import records
from ..worker.execute import execute, show
from ..worker.loading import run_without_attempt
from ..worker.own_code import importing_from
from ..worker.ranks import run_ranks
from ..worker.signals import StopFlag
from . import torchrun_options
from .options import RunOptions, takes_keywords_of
from .recipe_checks import RecipeChecks
from .recipes import ConfigName, as_words, resolve_arguments, without_dashes
from .torchrun_options import RankPlan

_HELD_STATES = (State.PENDING, State.RUNNING, State.UNKNOWN)
_ONE_RANK: torchrun_options.TorchrunOptions = {"--nproc-per-node": "1"}


@takes_keywords_of(RunOptions)
def run(
    overrides: Sequence[str] = (),
    *,
    recipe: str | os.PathLike[str] | None = None,
    config: ConfigName = None,
    from_sig: str | None = None,
    project: ProjectLike = None,
    **keywords: Any,
) -> Status | None:
    """Run an XP in this process, or on several ranks, and wait until it ends.

    Args:
        overrides: The XP's overrides, as in `["optim.lr=0.01"]`.
        recipe: A recipe's name, its Python file or its module.
        config: A config's name, or a YAML file.
        from_sig: An XP whose overrides come before these.
        project: The project, or a folder in it. By default, that of the current folder.

    Keyword Args:
        distributed: Start a rank for each GPU, or 2 CPU ranks without one.
        torchrun: A list of torchrun's options. Any of them implies `distributed`.
        snapshot: Run a snapshot of the code, as a submitted job does.
        clear, yes, on_drift, on_stale, code: As for `launch`.

    Returns:
        The XP's status, also if it has failed. None for `show=true`, and on a machine that only
        lends its ranks to another's run.

    Raises:
        UsageError: If the config is wrong, or the XP has drifted or has a job.
    """
    options = RunOptions(**keywords)
    project = find_project(project)
    more_overrides, torchrun = torchrun_options.split_arguments(options.torchrun)
    inherited = overrides_of(project, from_sig) if from_sig is not None else []
    words = [*as_words(overrides), *without_dashes(more_overrides, project, torchrun_options.NAMES)]
    overrides = resolve_arguments(words, config, project, recipe=recipe, inherited=inherited)
    [wanted] = expand(project, [Declared(overrides)], {})
    if wanted.settings and wanted.settings.show:
        show(run_without_attempt(project, wanted.xp, wanted.composed), wanted.composed.config)
        return None

    checks = RecipeChecks(project)
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    asked_by = "-d" if options.distributed else next(iter(torchrun), None)
    checks.require_ranks(wanted.composed, world_size, asked_by)
    if world_size > 1:  # Something else, such as torchrun, has started a command for each rank.
        rendezvous = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        plan = RankPlan(None, world_size, rendezvous)
    elif asked_by:
        plan = torchrun_options.complete(torchrun)
    else:
        plan = RankPlan(None, 1, None)
    if wanted.settings:
        wanted.settings.check_ranks(plan.ranks)
    identify(project, [wanted])
    return _ForegroundRun(project, wanted, options, plan, checks).run()


def _refusal(status: Status) -> UsageError:
    """Return the error for an XP that something else holds, or may hold."""
    if status.state is State.UNKNOWN or status.attempt is None:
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


@dataclass
class _ForegroundRun:
    """The steps of one `orch run`, from an identified XP to its status."""

    project: Project
    wanted: WantedXP
    options: RunOptions
    plan: RankPlan
    checks: RecipeChecks

    @property
    def is_shared(self) -> bool:
        """Whether other commands run ranks of the same attempt."""
        return bool(self.plan.rendezvous)

    def run(self) -> Status | None:
        if self.options.clear:
            self._clear()
        else:
            self._settle_stale()
            for note in notes.on_equivalent_xps([self.wanted]):
                say(note)
        self._require_readable()
        self._await_parent()
        stop = StopFlag()
        with stop.listening():
            attempt = self._acquire_attempt()
            if attempt is None:
                return self._report_finished()
            say(f"XP {self.wanted.sig}: {self.wanted.xp.folder}")
            exit_status = self._execute(attempt, stop)
        status = self._observe()
        is_newest = status.attempt is not None and status.attempt.spec.token == attempt.spec.token
        if not is_newest and not attempt.exit_record():
            raise OrchError(
                f"XP {status.sig} was cleared or has a newer attempt, "
                "so this run stops without writing."
            )
        only_lent_ranks = self.is_shared and status.live and exit_status == 0
        return None if only_lent_ranks else status

    def _observe(self) -> Status:
        status = observe_one(self.project.store, self.wanted.xp, self.wanted.kind)
        weigh_changes(
            self.project, StalenessChecker(self.project), self.wanted, status, self.options.rules
        )
        return status

    def _clear(self) -> None:
        """Delete the XP, once it is known that it can start again."""
        wanted, store = self.wanted, self.project.store
        if self.is_shared:
            raise UsageError(
                "--clear can't be part of a run that several commands share: "
                "each would clear the others'."
            )
        if wanted.kind != TRAIN:
            raise UsageError(
                f"--clear would delete the XP that execute_only={wanted.kind} runs on. "
                "Leave it out."
            )
        wanted.start_afresh()
        self.checks.require_ready(wanted, self.options.snapshot)
        hold_for_parent(self.project, wanted)
        if records.exists(wanted.xp.folder) and not self.options.yes:
            status = observe_one(store, wanted.xp)
            if status.live and not has_terminal():
                raise UsageError(
                    f"{_refusal(status)} With --yes, --clear stops it and deletes the XP."
                )
            confirm_clearing([status], ask_or_tell)
        clear_xps(store, [wanted.xp])

    def _settle_stale(self) -> None:
        """Carry out `--on-stale`, or set aside a finished result whose drift is accepted."""
        wanted, status = self.wanted, self._observe()
        if self.options.on_stale == "keep" and status.stale:
            keep_results([status])
            return
        if not starts_over(wanted, status, self.options.rules):
            return
        if status.state in _HELD_STATES:
            raise _refusal(status)
        if self.is_shared:
            raise UsageError(
                "Commands that share a run can't each start it afresh. Do so with `orch launch`."
            )
        if parent := next(stale_ancestors(self.project, [wanted], set()), None):
            raise UsageError(
                f"XP {status.sig} starts from {parent.sig}, which is stale too. Train that again "
                f"first, with `orch run -f {parent.sig} --on-stale redo`, "
                "or both with `orch launch`."
            )
        wanted.start_afresh()
        self.checks.require_best_mode(wanted)
        hold_for_parent(self.project, wanted)
        say(notes.starting_over([wanted], dry_run=False))
        set_aside(self.project, [wanted], [status])

    def _require_readable(self) -> None:
        xp, damage = self.wanted.xp, self.wanted.damage
        if not damage:
            return
        owner = other_owner_of_file(xp.folder)
        if owner and not os.access(xp.folder, os.X_OK):
            raise UsageError(
                f"XP {xp.sig} is private to {owner}. Ask them to open it, or use another ORCH_DIR."
            )
        raise RecordError(
            f"{damage}. Mend or restore the file, or use --clear to start XP {xp.sig} again."
        )

    def _await_parent(self) -> None:
        for rounds in itertools.count():
            if hold_for_parent(self.project, self.wanted) is None:
                return
            if rounds == 0:
                say(f"XP {self.wanted.sig} is waiting for its parent to finish...")
            time.sleep(min(5, 0.2 + rounds / 10))

    def _acquire_attempt(self) -> Attempt | None:
        """Claim an attempt, or join that of another machine. None if the XP has finished."""
        wanted, rules = self.wanted, self.options.rules
        while True:
            status = self._observe()
            if self._is_of_this_run(status):
                return status.attempt
            remember_drift([wanted])
            if error := notes.drift_error([wanted], rules):
                raise error
            if status.state in _HELD_STATES and status.reason is not Reason.DORA_LEFT_NO_RECORD:
                raise _refusal(status)
            if status.state is State.COMPLETED and wanted.kind == TRAIN:
                if not self._asks_for_more(status):
                    return None
                tidy_up(self.project.store, [status])  # The worker must see that it had finished.
                rules.replace_done = True
                status = self._observe()
                if error := notes.drift_error([wanted], rules):
                    raise error
                if status.state is not State.COMPLETED:
                    continue
            self.checks.require_ready(wanted, self.options.snapshot)
            if status.live:
                wait_until_stopped(self.project.store, [status])
            create_xp(self.project, wanted)
            attempt = claim(
                self.project,
                wanted,
                status.attempt,
                Foreground(),
                new_token(),
                code=self._code(),
                accept_drift=rules.accepts_drift,
                rendezvous=self.plan.rendezvous,
            )
            if attempt:
                for note in notes.on_code([wanted]):
                    say(note)
                return attempt
            time.sleep(0.05)

    def _asks_for_more(self, status: Status) -> bool:
        """Whether a finished XP runs again, as under Dora, since its excluded keys differ.

        A solver has nothing left to do, but a `main` may evaluate, show or train on.
        """
        if self.wanted.settings or not is_callers(status.xp):
            return False
        if status.reason is Reason.NO_RESULT:
            return True
        trained = telling_attempt(status)
        had = trained.spec.excluded if trained else None
        if had is None:  # Dora's own record has all the keys.
            had = dict(leaves(status.xp.frozen_config() or {}))
        asked = self.wanted.excluded_overrides
        return any(had.get(key, ABSENT) != value for key, value in asked.items())

    def _is_of_this_run(self, status: Status) -> bool:
        """Whether the live attempt was claimed by a command that meets this one."""
        if not (self.is_shared and status.live and status.attempt) or status.exit_record:
            return False
        return status.attempt.spec.rendezvous == self.plan.rendezvous

    def _code(self) -> CodeVersion:
        """Return the project's code, which a debugger can follow, unless the XP's own differs."""
        resumption, snapshot = self.wanted.resumption, self.options.snapshot
        if resumption and resumption.code and (resumption.code_changes or snapshot):
            return resumption.code
        return CodeVersion.today(self.project, snapshot, keep_copy=True)

    def _report_finished(self) -> Status:
        status = self._observe()
        flag = "--on-stale redo" if status.stale else "--clear"
        say(
            f"XP {status.sig} has already finished, in {status.folder}. "
            f"Add {flag} to train it afresh."
        )
        return status

    def _execute(self, attempt: Attempt, stop: StopFlag) -> int:
        """Run the attempt in this process or under torchrun, and return its exit status."""
        project, wanted, spec = self.project, self.wanted, attempt.spec
        arguments = self.plan.arguments
        # This process has imported today's code, so a snapshot needs a new one.
        if arguments is None and self.plan.ranks == 1 and (spec.snapshot or self.options.snapshot):
            arguments = torchrun_options.complete(_ONE_RANK).arguments
        device = wanted.settings.device if wanted.settings else wanted.composed.config.get("device")
        with holding_gpus(str(device), self.plan.ranks, is_shared=self.is_shared):
            return execute_here(project, attempt, wanted.resources, arguments, stop)


def execute_here(
    project: Project,
    attempt: Attempt,
    resources: Resources,
    rank_options: list[str] | None,
    stop: StopFlag,
) -> int:
    """Run a claimed attempt on ranks with these options of torchrun's, or else in this process."""
    spec = attempt.spec
    if rank_options is None:
        snapshot = project.store.snapshot(spec.snapshot) if spec.snapshot else None
        with importing_from(snapshot, project.root, for_attempt=True):
            return execute(attempt, stop, own_process=False)
    folder = project.store.submission(spec.token)
    job_spec = JobSpec(spec.token, attempt.xp_folder.name, folder, project.root, resources, 1)
    job_spec.write_manifest([attempt])
    return run_ranks(attempt, folder, rank_options, stop)
