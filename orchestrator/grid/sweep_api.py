"""`orch sweep`, as a function."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..experiment.entries import Program
from ..project.discovery import find_project
from ..project.grid_names import grid_files
from ..project.project import Project
from ..recipes.catalog import look_up
from ..reports.goals import mode_of
from ..scheduling.wanted import WantedXP
from ..secrets import holds_credential, refuse_credentials
from ..states.lookup import ProjectLike
from ..text import count, say, shorten
from ..util import records
from ..util.extensions import SCRIPT
from .api import DeclaredGrid, Outcome, declare_pipeline, declare_xps, reconcile_grid
from .explorer import Explorer
from .files import load_explorer
from .launcher import Launcher
from .options import GridOptions, takes_keywords_of
from .recipes import ConfigName, as_words, is_bare, split_target
from .sweep_names import check_name, default_name, identities, require_free
from .sweep_record import Sweep, record_path, stored_sweep
from .sweep_syntax import as_flags, axes_of, configured_words
from .torchrun_options import dashed_overrides

_PYTHON = re.compile(r"python[\d.]*")
_SCRIPT = re.compile(r"\.py(:\w+)?$")
_PLAIN_WORD = re.compile(r"([\w@%+=:,./-]|\{[\w.-]+\})+")
_VARIABLE = re.compile(r"\$[A-Z_][A-Z\d_]*\b|\$\{[A-Z_][A-Z\d_]*\}")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_OPERATORS = {"&&", "||", "|", ">", ">>", "2>&1", "&>"}
_DEFINES_SOLVER = re.compile(rb"(?m)^class \w+\([^)]*Solver\b")


@takes_keywords_of(GridOptions)
def sweep(
    arguments: Sequence[str] = (),
    *,
    command: str | Sequence[str] | None = None,
    config: ConfigName = None,
    config_name: str | None = None,
    name: str | None = None,
    save: bool = False,
    trials: int | None = None,
    metric: str | None = None,
    mode: str | None = None,
    parallel: int | None = None,
    prune: str | None = None,
    grace: int | None = None,
    project: ProjectLike = None,
    **keywords: Any,
) -> Outcome:
    """Make a grid of all the combinations of some values, submit what is missing, and watch it.

    Args:
        arguments: Overrides in Hydra's syntax of sweeps, as in `["lr=0.01,0.1", "seed=range(3)"]`.
            A Hydra script or a recipe may come first.
        command: A command to run in place of the project's code, as text or as words. Each
            `{key}` in it is filled with that key's value.
        config: A config's name, or a YAML file.
        config_name: For a Hydra app, the primary config, as Hydra's `--config-name` takes it.
        name: The grid's name. By default it is derived from the sweep.
        save: Write the sweep as the grid file of that name, even in a dry run.
        trials: Search: draw so many XPs, also from words such as `"lr=interval(0,1)"`.
        metric: What the search compares them by. By default, "valid.loss".
        mode: "min" or "max". By default, as the metric's name suggests.
        parallel, prune, grace: As for `Launcher.search`.
        project: The project, or a folder in it. By default, that of the current folder.

    Keyword Args:
        patterns, slurm, backend, snapshot, retry, replace, replace_done, on_drift, on_stale, code,
            cancel, clear, dry_run, yes, init, monitor, interval, trim, trim_last, all_rows, table,
            silent: As for `run_grid`.

    Returns:
        The statuses of the XPs, as `run_grid` does. The list's `grid` is the grid's name.

    Raises:
        UsageError: If the sweep or a config is wrong, or the name is taken. Nothing has been
            submitted then.
        BackendError: If the back end refuses the jobs, or can't be asked.
    """
    options = GridOptions(**keywords)
    base = Path() if project is None or isinstance(project, Project) else Path(project)
    project = find_project(project)
    if name is not None:
        check_name(name)
    search = _search_keywords(
        metric=metric, mode=mode, trials=trials, parallel=parallel, prune=prune, grace=grace
    )
    parsed = _parse(project, base, as_words(arguments), command, config, config_name, search)
    parsed.slurm = dict(options.slurm or {})
    explorer = Explorer(parsed.declare)
    pipeline, xps = declare_pipeline(project, explorer, None, options)
    examples = xps or declare_xps(project, Explorer(parsed.declare_example), None, options)

    grid = DeclaredGrid(
        name or default_name(project, parsed, xps), xps, explorer, pipeline=pipeline
    )
    file = grid_files(project).get(grid.name)
    if file:
        _require_same_xps(project, file, grid, parsed, options)
    elif not _goes_on_with_search(project, grid.name, parsed):
        require_free(project, grid.name, xps)
    new_file = _checked_new_file(project, grid.name, parsed) if save and not file else None
    tell = (lambda message: None) if options.silent else say

    def record() -> None:
        tell(_announcement(grid, parsed))
        if new_file:
            _create(new_file, parsed.as_grid_file())
        if save:
            tell(f"It is saved as {os.path.relpath(new_file or file or '')}.")
        if options.dry_run:
            return
        if file or new_file:  # From now on, the file says what the grid is.
            record_path(project, grid.name).unlink(missing_ok=True)
        else:
            store_sweep(project, grid.name, parsed, examples)

    grid.on_record = record
    return reconcile_grid(project, grid, options)


def _search_keywords(**given: Any) -> dict[str, Any]:
    """Return the keywords of `Launcher.search`, or none for a sweep of all combinations."""
    keywords = {name: value for name, value in given.items() if value is not None}
    if keywords and "trials" not in keywords:
        flag = next(iter(keywords))
        raise UsageError(
            f"--{flag} is for a search. Add --trials and their number, or write {flag}=VALUE "
            "if it is a key of your config."
        )
    if not keywords:
        return {}
    metric = keywords.get("metric", "valid.loss")
    mode = keywords.get("mode") or mode_of(str(metric))
    if mode is None:
        raise UsageError(
            f"The name {shorten(str(metric))!r} doesn't tell whether a lower value is better. "
            "Add --mode min or --mode max."
        )
    return {"metric": metric, "mode": mode} | keywords


def _goes_on_with_search(project: Project, name: str, parsed: Sweep) -> bool:
    """Whether a sweep is the search that has this name already."""
    stored = stored_sweep(project, name) if parsed.search else None
    return stored is not None and sorted(stored.question) == sorted(parsed.question)


def store_sweep(project: Project, name: str, swept: Sweep, xps: Sequence[WantedXP]) -> None:
    """Store a sweep for `orch grid NAME`, where only those can read it who may read its XPs."""
    refuse_credentials(repr(swept.slurm), "A slurm setting")
    privacy = xps[0].privacy
    assert privacy is not None
    project.claim_store()
    path = record_path(project, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    records.write(path, swept, create=privacy.audience(vars(swept)).create)


def owner_of(project: Project, swept: Sweep) -> Project:
    """Return the project whose entry and composer hold for the code that a sweep runs."""
    return project.for_xp(swept.bind_code(Launcher(project=project))._argv)


def _parse(
    project: Project,
    base: Path,
    words: list[str],
    command: str | Sequence[str] | None,
    config: ConfigName,
    config_name: str | None,
    search: dict[str, Any],
) -> Sweep:
    """Return the sweep that a command line stands for. Its files are relative to `base`."""
    if not (words or command or config or config_name):
        raise UsageError("There is nothing to sweep. Give values, as in `orch sweep seed=1,2,3`.")
    words = dashed_overrides(words)
    if words and _PYTHON.fullmatch(os.path.basename(words[0])) and is_bare(words[0]):
        if not any(is_bare(word) and _SCRIPT.search(word) for word in words):
            raise _not_a_target(words[0])
        words = words[1:]
    overrides = [word for word in words if not is_bare(word)]
    names = [word for word in words if is_bare(word)]
    if command is None:
        parsed = _code_named(project, base, names, config)
    elif names or config:
        raise UsageError(
            f"Both {[*names, config][0]} and a command after `--` are given. Keep one of them. "
            "A key's values have no spaces between them, as in lr=1,2."
        )
    else:
        parsed = Sweep(command=_template(command))
        _refuse_paths_from_elsewhere(project, base, parsed.command or "")
    if config_name is not None:
        parsed.script = _with_config_name(owner_of(project, parsed), config_name)

    owner = owner_of(project, parsed)
    composer = owner.composer()
    parsed.search, draws = search, bool(search)
    parsed.axes, parsed.intervals = axes_of(overrides, composer, command is not None, draws)
    program = Program.of_main(owner.main)
    is_script = program is not None and program.key == SCRIPT
    if is_script and (more := configured_words(parsed.axes, composer, draws)):
        parsed.axes, parsed.intervals = axes_of([*more, *overrides], composer, draws=draws)
    if draws and not (parsed.varied or parsed.intervals):
        raise UsageError(
            "--trials has nothing to draw from. Give a key several values, or an interval, as in "
            "'lr=tag(log,interval(1e-5,0.1))'."
        )
    if owner.takes_flags and owner.write_overrides:
        parsed.axes = [as_flags(axis, owner.write_overrides) for axis in parsed.axes]
    return parsed


def _with_config_name(owner: Project, config_name: str) -> str:
    """Return how `Launcher.script` names a Hydra app on another primary config."""
    program = Program.of_main(owner.main)
    if not config_name:
        raise UsageError("--config-name has no value. Write the name of a config file after it.")
    if program is None or program.key != SCRIPT:
        raise UsageError(
            f"--config-name {shorten(config_name)} is for a @hydra.main script, and this sweep "
            "runs none. Name the script, or for a command put the flag after `--`. "
            "`--config FILE` takes overrides from a file."
        )
    return f"{program.text} --config-name {config_name}"


def other_config_folder(flag: str) -> UsageError:
    """Return the error for Hydra's `--config-path` or `--config-dir`."""
    return UsageError(
        f"orch takes a script's config folder from its @hydra.main, and has no {flag}. Choose a "
        "file in that folder with --config-name, or sweep the script as a command: "
        f"orch sweep lr=1,2 -- python train.py {flag} FOLDER lr={{lr}}"
    )


def _code_named(project: Project, base: Path, names: list[str], config: ConfigName) -> Sweep:
    """Return a sweep, without values yet, of the script, or the recipe and the config."""
    scripts = [name for name in names if _is_script(project, base / name)][:1]
    recipe, config, surplus = split_target([name for name in names if name not in scripts], config)
    is_found = recipe and (shutil.which(recipe) or os.path.isfile(base / recipe))
    is_program = is_found and not str(recipe).endswith(".py")
    if recipe and (scripts or (is_program and not look_up(project, recipe))):
        raise _not_a_target(recipe)
    if surplus:
        raise _not_a_target(surplus[0])
    return Sweep(
        script=path_from_root(project, base / scripts[0]) if scripts else None,
        recipe=_from_root(project, base, recipe) if recipe else None,
        config=_from_root(project, base, config) if config else None,
    )


def _not_a_target(word: str) -> UsageError:
    return UsageError(
        f"{shorten(word)!r} is not KEY=VALUES, nor the one Hydra script or recipe to sweep. "
        "A command goes after `--`: orch sweep lr=1,2 -- python run.py --lr {lr}. "
        "The grid's name goes after --name."
    )


def _is_script(project: Project, path: Path) -> bool:
    """Whether a word names a Python file to run, and not a recipe."""
    if not _SCRIPT.search(path.name):
        return False
    if not (project.entry.runs_solver and path.is_file()):
        return True
    source = path.read_bytes()
    return b"hydra.main" in source or not _DEFINES_SOLVER.search(source)


def _from_root(project: Project, base: Path, given: str | os.PathLike[str]) -> str:
    """Return a file's path from the project's root, as a launcher takes it. Names stay."""
    path = base / given
    return path_from_root(project, path) if os.path.isfile(path) else os.fspath(given)


def path_from_root(project: Project, file: Path) -> str:
    """Return a file's path from the project's root. If the file is a link, it keeps its name."""
    return os.path.relpath(file.parent.resolve() / file.name, project.root)


def _template(command: str | Sequence[str]) -> str:
    """Join a command's words, with quotes where they are needed. One word alone is a whole line."""
    words = as_words(command)
    if not words:
        raise UsageError("No command follows `--`. Add one, or leave the dashes out.")
    if len(words) == 1:
        return words[0]
    if operator := next((word for word in words if word in _OPERATORS), None):
        raise UsageError(
            f"The command has {operator} as a word, which its program would get as an argument. "
            "Put the whole command in single quotes: -- 'python run.py --lr {lr} | tee log'"
        )
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """Quote a word for bash. `NAME=` still sets a variable, and the job fills in a `$NAME`."""
    if _PLAIN_WORD.fullmatch(word):
        return word
    assignment = _ASSIGNMENT.match(word)
    name = assignment[0] if assignment else ""
    value = word.removeprefix(name)
    has_only_variables = _PLAIN_WORD.fullmatch(_VARIABLE.sub("x", value))
    return name + (f'"{value}"' if has_only_variables else shlex.quote(value))


def _refuse_paths_from_elsewhere(project: Project, base: Path, template: str) -> None:
    """Refuse a command that names a file from a subfolder, since its jobs run in the root."""
    for word in template.split():
        typed, in_job = base / word, project.root / word
        if os.path.isfile(typed) and typed.resolve() != in_job.resolve():
            raise UsageError(
                f"The command names {shorten(word)}, but it will run in {project.root}. "
                f"Write {_from_root(project, base, word)}."
            )


def _require_same_xps(
    project: Project, file: Path, grid: DeclaredGrid, parsed: Sweep, options: GridOptions
) -> None:
    """Refuse the name of a grid file, unless that is this very sweep, as `--save` leaves it."""
    is_same = file.read_bytes() == os.fsencode(parsed.as_grid_file())
    if not (is_same or parsed.search):
        with suppress(UsageError):
            pipeline, in_file = declare_pipeline(
                project, load_explorer(project, file), file, options
            )
            is_same = identities(in_file) == identities(grid.xps) and not pipeline.has_decisions
    if not is_same:
        raise UsageError(
            f"The name {grid.name!r} is that of the grid file {file}, which declares other XPs. "
            f"Run that with `orch grid {grid.name}`, or give the sweep another --name."
        )


def _checked_new_file(project: Project, name: str, parsed: Sweep) -> Path:
    """Return the file that `--save` will write."""
    if holds_credential(os.fsencode(repr(vars(parsed)))):
        raise UsageError(
            "A credential is typed into the sweep, and --save would write it into a file. "
            "Put it into .env, and read it from the environment."
        )
    return project.grids / f"{name.replace('.', '/')}.py"


def _create(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    if not records.create_text(file, text):
        raise UsageError(f"{file} exists, and is left as it is. Give the sweep another --name.")


def _announcement(grid: DeclaredGrid, parsed: Sweep) -> str:
    if search := parsed.search:
        goal = f"{'lowest' if search['mode'] == 'min' else 'highest'} {search['metric']}"
        trials = count(search["trials"], "trial")
        return f"The sweep is the grid {grid.name}, a search of {trials} for the {goal}."
    combinations = parsed.size
    message = f"The sweep is the grid {grid.name}, with {count(len(grid.xps), 'XP')}."
    if combinations > len(grid.xps):
        message += (
            f" It has {combinations:,} combinations, but some have the same signature, and of "
            "those the first is run. Signatures ignore slurm.* and the keys in dora.exclude."
        )
    return message
