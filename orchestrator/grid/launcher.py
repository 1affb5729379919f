"""What a grid file calls to declare its XPs."""

import copy
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..config.overrides import literal, to_overrides
from ..config.programs import override_for, without_program
from ..config.resources import check_resources
from ..errors import UsageError, raise_all
from ..experiment.entries import Program
from ..project.discovery import find_project
from ..project.project import Project
from ..scheduling.expand import Declared
from ..text import count, shorten
from ..util.extensions import COMMAND, SCRIPT
from ..util.extras import need
from .deciding import Decider
from .handles import PREFIX, Handle, as_handles, check_use, handles_in, new_handle, project_tag
from .options import ConfigName

MAX_XPS = 200_000

Writer = Callable[[Any], list[str]]
"""Turns the arguments of `Launcher.bind` into overrides."""


def _copied(value: Any) -> Any:
    """The value with its mappings and lists copied, since a grid may go on to change them."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


@dataclass
class _SharedState:
    """What all the launchers of one grid share."""

    writers: dict[Program | None, Writer]
    project: Project | None
    report: Callable[[list[str]], None]
    tag: str
    """What the project's handles start with."""
    declared: list[Declared] = field(default_factory=list)
    deciders: list[tuple[int, Decider]] = field(default_factory=list)
    handles: set[str] = field(default_factory=set)
    arrays: int = 0
    array_slurm: dict[str, Any] | None = None
    """The settings of the `job_array()` block that is open, if one is."""


class Launcher:
    """What a grid's explorer function gets. Each call of it declares an XP, and returns its handle.

    `bind`, `slurm`, `recipe`, `command`, `script` and `after` return a launcher with more defaults.
    Their forms with an underscore change this one.

        launcher.slurm_(gpus=2)
        small = launcher.bind(model="small")
        for lr in (1e-3, 3e-3):
            small({"optim.lr": lr})

    Args:
        groups: The names of the config's groups, if no `project` is given.
        write: Turns bound values into overrides, in place of the project's way.
        project: The XPs' project. By default, recipes are looked up in that of the current folder.
        report: Gets the problems of each config file that `recipe` reads.
    """

    def __init__(
        self,
        groups: Collection[str] = (),
        write: Writer | None = None,
        project: Project | None = None,
        report: Callable[[list[str]], None] = raise_all,
    ) -> None:
        self._shared = _SharedState(
            {}, project, report, project_tag(project.root if project else None)
        )
        if write or project is None:
            self._shared.writers[None] = write or (lambda value: to_overrides(value, groups))
        elif not project.builtin:  # A grid's code may count on what composing imports.
            self._shared.writers[None] = project.writer()
        self._program: Program | None = None
        self._bound: list[Any] = []
        """The values as they were bound, since another program writes them in its own way."""
        self._overrides: list[str] = []
        self._slurm: dict[str, Any] = {}
        self._after: tuple[str, ...] = ()

    @property
    def declared(self) -> list[Declared]:
        """The XPs that the grid has declared so far, through any of its launchers."""
        return self._shared.declared

    @property
    def deciders(self) -> list[tuple[int, Decider]]:
        """What the grid leaves to decide, each with the number of XPs declared before it."""
        return self._shared.deciders

    @property
    def _argv(self) -> list[str]:
        """The bound overrides, under the name that Dora's grids use to call `main.get_xp`."""
        return list(self._overrides)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Handle:
        """Declare an XP with the bound overrides and these, which are as for `bind`."""
        shared = self._shared
        if len(shared.declared) >= MAX_XPS:
            raise UsageError(
                f"The grid declares more than {MAX_XPS:,} XPs, the limit for one grid. Split it."
            )
        declared = self._declaration(*args, **kwargs)
        handle = new_handle(shared.tag, "\0".join([*declared.overrides, *declared.after]))
        declared.handle = str.__str__(handle)
        shared.declared.append(declared)
        shared.handles.add(declared.handle)
        return handle

    def _declaration(self, /, *args: Any, **kwargs: Any) -> Declared:
        """Return what a call with these arguments declares."""
        shared = self._shared
        in_array = shared.array_slurm is not None
        if in_array and shared.array_slurm != self._slurm:
            raise UsageError(
                "The XPs of a job_array() share their slurm settings. "
                "Change them before the `with`."
            )
        overrides = [*self._overrides, *self._write([*args, kwargs])]
        array = shared.arrays if in_array else None
        return Declared(overrides, self._slurm, array, self._needs(overrides))

    def _needs(self, overrides: Sequence[str] | None = None) -> tuple[str, ...]:
        """Return the handles that an XP with these overrides, or the bound ones, waits for."""
        overrides = self._overrides if overrides is None else overrides
        if PREFIX not in "".join(overrides):
            return self._after
        for override in overrides:
            check_use(override)
        return tuple(dict.fromkeys([*self._after, *self._own(handles_in(overrides))]))

    def _own(self, handles: Iterable[str]) -> list[str]:
        """Return the handles as plain text, each once. Raises unless all are of this grid."""
        own = [str.__str__(handle) for handle in dict.fromkeys(handles)]
        for handle in own:
            if handle not in self._shared.handles:
                owner = "grid" if handle.startswith(self._shared.tag) else "project"
                raise UsageError(
                    f"A handle of another {owner} is used here. An XP can wait only for one that "
                    "its own grid declares. Declare that one here too, since equal declarations "
                    "are one XP, or give the path of its result."
                )
        return own

    def after(self, *handles: Handle | Iterable[Handle]) -> "Launcher":
        """Return a launcher whose XPs wait until others have completed. No signature changes.

        Args:
            handles: What declaring those XPs has returned, or lists of that.
        """
        return copy.copy(self).after_(*handles)

    def after_(self, *handles: Handle | Iterable[Handle]) -> "Launcher":
        """Like `after`, but change and return this launcher."""
        self._after = tuple(self._own([*self._after, *as_handles(handles, "after()")]))
        return self

    def best(
        self,
        handles: Iterable[Handle],
        metric: str,
        mode: str,
        *,
        scope: str = "best",
        skip_failed: bool = False,
    ) -> Handle:
        """Return a handle for the best of some XPs, which is chosen once they have all ended.

        An XP that has diverged or was pruned loses. Of equally good ones, the first wins.

        Args:
            handles: The candidates.
            metric: What they are compared by, as `orch ls` names it, such as "valid.loss".
            mode: "min" or "max".
            scope: Whether each XP counts with its "best" value, or with its "last".
            skip_failed: Choose among the others if one has failed or was cancelled. Otherwise
                the decision waits until that one is retried.
        """
        from .best import Best, check_goal  # It imports the queries, which a plain grid needn't.

        check_goal(metric, mode, scope)
        inputs = self._own(as_handles([handles], "best()"))
        if not inputs:
            raise UsageError("best() was given no XPs to choose from. Give it their handles.")
        goal = {"metric": metric, "mode": mode, "scope": scope}
        label = f"best({metric})"
        return self._add(Best(label=label, inputs=inputs, skip_failed=bool(skip_failed), **goal))

    def search(
        self,
        space: Callable[[Any], Any],
        metric: str,
        mode: str,
        *,
        trials: int,
        parallel: int = 4,
        sampler: Any = None,
        scope: str = "best",
        prune: str | None = None,
        grace: int | None = None,
        factor: int | None = None,
    ) -> Handle:
        """Draw XPs from a space with Optuna, and return a handle for the best that completes.

            def space(trial):
                return {"optim.lr": trial.suggest_float("lr", 1e-5, 1e-1, log=True)}

            winner = launcher.search(space, "valid.loss", "min", trials=30, prune="asha")

        Args:
            space: Takes an Optuna trial, and returns values as `bind` takes them.
            metric, mode, scope: As for `best`.
            trials: How many XPs to draw.
            parallel: How many of them run at once.
            sampler: One of Optuna's. By default, TPE with the seed 0.
            prune: "asha" or "median", to stop poor trials early.
            grace, factor: As for `prune`.
        """
        need("optuna", "search", "A search")
        from .pruning import Pruning
        from .search import Search
        from .trials import Drawer

        if prune is None and (grace is not None or factor is not None):
            raise UsageError(
                f"{'factor' if grace is None else 'grace'} is given, but prune is not. "
                'Add prune="asha", or leave it out.'
            )
        base = self._declaration()
        search = Search(
            label=f"search({metric})",
            inputs=list(base.after),
            base=base,
            earlier_bases=[other.base for _, other in self.deciders if isinstance(other, Search)],
            space=space,
            sampler=sampler,
            metric=metric,
            mode=mode,
            scope=scope,
            trials=trials,
            parallel=parallel,
            pruning=None if prune is None else Pruning(metric, mode, prune, grace, factor),
        )
        drawer = Drawer(space, search.sampler, mode, self._write)
        samples = drawer.samples()
        drawer.check_sampler(samples)
        for trial in samples:
            search.inputs = self._own([*search.inputs, *self._needs(trial.overrides)])
        return self._add(search)

    def prune(
        self,
        handles: Iterable[Handle],
        metric: str,
        mode: str,
        *,
        method: str = "asha",
        grace: int | None = None,
        factor: int | None = None,
    ) -> None:
        """Stop those of some XPs early that do worse than the others.

        Args:
            handles: The XPs.
            metric, mode: As for `best`. With a name such as "step.loss", steps count as epochs.
            method: "asha" or "median".
            grace: The first epoch at which an XP can be pruned. By default, the very first.
            factor: ASHA lets the best of each so many go on, for so many times as long. It is 4
                by default.
        """
        from .best import check_goal
        from .pruning import MAX_RIVALS, Prune, Pruning

        check_goal(metric, mode)
        inputs = self._own(as_handles([handles], "prune()"))
        if not 0 < len(inputs) <= MAX_RIVALS:
            raise UsageError(
                f"prune() was given {count(len(inputs), 'XP') if inputs else 'no XPs'}. "
                f"Give it the handles of up to {MAX_RIVALS:,}."
            )
        self._refuse_pruning_past_a_choice(set(inputs))
        pruning = Pruning(metric, mode, method, grace, factor)
        self._add_rule(Prune(label=f"prune({metric})", inputs=inputs, pruning=pruning))

    def _refuse_pruning_past_a_choice(self, pruned: set[str]) -> None:
        """Raise if a `best` would come before it is known which of its candidates stay pruned."""
        from .best import Best

        for position, decider in self.deciders:
            is_concerned = isinstance(decider, Best) and not pruned.isdisjoint(decider.inputs)
            if is_concerned and pruned - {xp.handle for xp in self.declared[:position]}:
                raise UsageError(
                    f"prune() compares candidates of {decider.label} with XPs that are declared "
                    "after that choice. Declare them all before it, or prune them separately."
                )

    def _add(self, decider: Decider) -> Handle:
        """Declare something that chooses a winner, and return the handle for that."""
        labels = {other.label for _, other in self.deciders}
        numbered = (f"{decider.label}#{number}" for number in itertools.count(2))
        if decider.label in labels:
            decider.label = next(label for label in numbered if label not in labels)
        handle = new_handle(self._shared.tag, "\0".join([decider.label, *decider.inputs]))
        decider.handle = str.__str__(handle)
        self._shared.handles.add(decider.handle)
        self._add_rule(decider)
        return handle

    def _add_rule(self, decider: Decider) -> None:
        """Declare something that has a say over XPs as their results come in."""
        self.deciders.append((len(self.declared), decider))

    def bind(self, /, *args: Any, **kwargs: Any) -> "Launcher":
        """Return a launcher whose XPs also have these overrides.

        Args:
            args: Overrides as text, dicts of keys and values, or lists of those.
            kwargs: More keys and values.
        """
        return copy.copy(self).bind_(*args, **kwargs)

    def bind_(self, /, *args: Any, **kwargs: Any) -> "Launcher":
        """Like `bind`, but change and return this launcher."""
        self._overrides = [*self._overrides, *self._write([*args, kwargs])]
        self._bound = [*self._bound, *_copied([*args, kwargs])]
        return self

    def _write(self, values: list[Any]) -> list[str]:
        """Turn values into overrides. No config is composed before the first are written."""
        writers, program = self._shared.writers, self._program
        if program not in writers:
            writers[program] = find_project(self._shared.project).for_program(program).writer()
        return writers[program](values)

    def command(self, template: str) -> "Launcher":
        """Return a launcher whose XPs run a shell command, with their keys filled in.

            train = launcher.command("python run.py --lr {lr} --out {folder}")
            train(lr=0.01)

        Args:
            template: The command. `{KEY}` stands for a key's value, which stays one word,
                `{folder}` for the XP's folder, and `{sig}` for its signature.
        """
        return copy.copy(self).command_(template)

    def command_(self, template: str) -> "Launcher":
        """Like `command`, but change and return this launcher."""
        if not isinstance(template, str):
            raise UsageError(
                f"The command is {shorten(repr(template))}, but must be one text, "
                'as in "python run.py --lr {lr}". shlex.join makes one of a list.'
            )
        return self._choose(Program(COMMAND, template))

    def script(self, path: str | os.PathLike[str]) -> "Launcher":
        """Return a launcher whose XPs run a script with `@hydra.main`, on that script's config.

        Args:
            path: The script, relative to the project. `--config-name NAME` may follow it.
        """
        return copy.copy(self).script_(path)

    def script_(self, path: str | os.PathLike[str]) -> "Launcher":
        """Like `script`, but change and return this launcher."""
        return self._choose(Program(SCRIPT, os.fspath(path)))

    def _choose(self, program: Program) -> "Launcher":
        """Run this program, with the values that are bound so far."""
        self._program = program
        self._overrides = [override_for(program), *without_program(self._write(self._bound))]
        return self

    def slurm(self, **kwargs: Any) -> "Launcher":
        """Return a launcher whose XPs have these resources.

        Args:
            kwargs: Keys of the config's `slurm` section, as in `gpus=8`.

        Raises:
            UsageError: If a key or a value is wrong.
        """
        return copy.copy(self).slurm_(**kwargs)

    def slurm_(self, **kwargs: Any) -> "Launcher":
        """Like `slurm`, but change and return this launcher."""
        check_use(f"slurm={kwargs}")
        check_resources(kwargs)
        self._slurm = self._slurm | copy.deepcopy(kwargs)
        return self

    def recipe(self, name: ConfigName = None, config: ConfigName = None) -> "Launcher":
        """Return a launcher whose XPs have a recipe, a config, or both, as `orch run` takes them.

        Args:
            name: A recipe's name, its module, or its file relative to the project.
            config: A config's name, or a YAML file relative to the project.
        """
        return copy.copy(self).recipe_(name, config)

    def recipe_(self, name: ConfigName = None, config: ConfigName = None) -> "Launcher":
        """Like `recipe`, but change and return this launcher."""
        from .recipes import expand_recipe, split_target  # It imports Hydra.

        project = find_project(self._shared.project)
        name, config, _ = split_target([] if name is None else [os.fspath(name)], config)
        expanded = expand_recipe(
            project, name, config, before=self._overrides, base=project.root, is_complete=False
        )
        self._shared.report(expanded.problems)
        self._overrides = self._bound = expanded.overrides
        return self

    @staticmethod
    def literal(value: Any) -> Any:
        """Wrap a value to bind, so that its text arrives as it is, even `${...}` or `???`."""
        return literal(value)

    @contextmanager
    def job_array(self) -> Iterator[None]:
        """Put the XPs that are declared inside the `with` block into a job array of their own."""
        shared = self._shared
        if shared.array_slurm is not None:
            raise UsageError("A job_array() can't be opened inside another. Close the first one.")
        shared.arrays += 1
        shared.array_slurm = self._slurm
        try:
            yield
        finally:
            shared.array_slurm = None
