"""Importing libraries once in a slot, for all the members that it forks.

A library is preloaded only if the members' code begins by importing it, and if that leaves nothing
behind that forks can't share: no thread, process, open or temporary file, or log handler. Starting
CUDA leaves several. Nor may it seed a random generator. The project's own modules are never
preloaded.
"""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, NoReturn

import psutil

from ..backends.running import Placement
from ..errors import OrchError
from ..experiment.attempt import Attempt
from ..experiment.config import Config, from_yaml
from ..experiment.inputs import read_inputs
from ..secrets import envfile
from ..snapshot import fingerprints
from ..text import masked, say
from ..util import processes
from ..util.memory import importing_torch
from . import environment
from .generators import Generators
from .leading_imports import Import, leading_imports
from .redirect import active
from .startup import orch_loads

_LIMIT = "ORCH_JOB_PRELOADS"
"""In a slot that has started afresh, how many of the imports were safe."""
_AS_ONLY_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def _lasting_threads() -> int:
    """How many threads a fork would miss. OpenBLAS and pyarrow's allocator prepare for forks."""
    if psutil.Process().num_threads() > 1:
        pid = os.fork()
        if pid == 0:
            os._exit(0)
        os.waitpid(pid, 0)
    threads = 0
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            threads += not name.read_text().startswith("jemalloc")
    return threads


def _pass_on(output: IO[bytes]) -> None:
    output.seek(0)
    os.write(2, os.fsencode(masked(os.fsdecode(output.read()))))


@contextmanager
def _masked_output() -> Iterator[None]:
    """Hold back what the block prints, and add it to the job's output without its secrets."""
    with tempfile.TemporaryFile() as file, ExitStack() as stack:
        stack.callback(_pass_on, file)
        for descriptor in (1, 2):
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
        yield


def _start_of(attempt: Attempt, config: Config) -> tuple[list[str], list[str]]:
    """The modules that an attempt begins by importing, and the head of its `sys.path`."""
    spec, root = attempt.spec, Path(attempt.spec.project)
    module, folders = resolve_name(spec.entry.runner).first_module(spec.entry, config, root)
    return [*spec.imports, *filter(None, [module])], list(map(str, [*folders, root, root / "src"]))


class Preloader:
    """What a slot has imported, and which members may have that."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._variables = dict(os.environ)
        self._loaded: list[Import] = []
        self._threads: object = None
        self._scratch: str | None = None
        self.generators = Generators()
        self._fingerprinted: set[str] = set()
        self._imports_by_code: dict[str, list[Import]] = {}

    def _has_snapshot_of(self, attempt: Attempt) -> bool:
        redirect = active()
        return attempt.spec.snapshot == (Path(redirect.orch_snapshot).name if redirect else None)

    def _needs(self, attempt: Attempt) -> tuple[list[Import], object]:
        """The libraries that an attempt begins with, and the threads that they'd be told of."""
        spec, config = attempt.spec, from_yaml(attempt.spec.config)
        threads = config.get("num_threads") or self._placement.cpus
        modules, folders = _start_of(attempt, config)
        code = repr((modules, folders))
        if code not in self._imports_by_code:
            self._imports_by_code[code] = leading_imports(modules, folders)
        # `imports` come first, with a thread for each core, and may be needed to tell the number.
        is_known = isinstance(threads, int) and threads > 0
        if not is_known or (spec.imports and threads != self._placement.cpus):
            return [], None
        return self._imports_by_code[code], threads

    def suits(self, attempt: Attempt) -> bool:
        """Whether a fork can run this attempt. If not, it takes a new Python."""
        if not self._has_snapshot_of(attempt):
            return False
        if not self._loaded:
            return True
        with suppress(OrchError, ImportError):
            imports, threads = self._needs(attempt)
            return threads == self._threads and set(self._loaded) <= set(imports)
        return False

    def load(self, attempt: Attempt) -> None:
        """Import orch's own modules, and what this attempt can safely have imported for it."""
        limit = int(self._variables.pop(_LIMIT, sys.maxsize))
        os.environ.pop(_LIMIT, None)
        envfile.load_for_job(Path(attempt.spec.project))
        imports: list[Import] = []
        with importing_torch(), suppress(OrchError, ImportError):
            from . import job, runners  # noqa: F401

            # Libraries such as Lightning read the rank as they are imported. On macOS, a fork
            # can't use the system's frameworks.
            if self._placement.ranks == 1 and sys.platform == "linux":
                imports, self._threads = self._needs(attempt)
        if not (imports[:limit] and self._has_snapshot_of(attempt)):
            return
        with self._as_in_a_worker(attempt), importing_torch():
            for wanted in imports[:limit]:
                if hindrance := self._import(wanted, Path(attempt.spec.project)):
                    say(f"orch: each XP imports {wanted.module} itself, since that {hindrance}.")
                    self._start_afresh()
                self._loaded.append(wanted)

    @contextmanager
    def _as_in_a_worker(self, attempt: Attempt) -> Iterator[None]:
        """Have the variables and the path that a worker's imports see. What those set is kept."""
        assert isinstance(self._threads, int)
        environment.export_allocator()
        environment.export_threads(self._threads)
        before, tempdir = dict(os.environ), tempfile.tempdir
        environment.make_scratch(attempt.spec.scratch)
        self._scratch = os.environ.pop("ORCH_JOB_SCRATCH")
        os.environ.update(_AS_ONLY_RANK)
        with ExitStack() as stack:
            self.generators.watch(stack)
            _, folders = _start_of(attempt, from_yaml(attempt.spec.config))
            for folder in reversed(folders):
                sys.path.insert(0, folder)
                stack.callback(sys.path.remove, folder)
            yield
        tempfile.tempdir = tempdir
        for name in ("TMPDIR", *_AS_ONLY_RANK):
            os.environ.pop(name, None)
            if name in before:
                os.environ[name] = before[name]

    def _import(self, wanted: Import, root: Path) -> str | None:
        """Import a library. Returns why forks can't share the result, if they can't."""
        assert self._scratch
        redirect = active()
        sources: list[str] = []
        own_folders = (f"{root}/", f"{redirect.orch_snapshot if redirect else root}/")
        descriptors = psutil.Process().num_fds()
        stop_listening = orch_loads.listen(sources.append)
        try:
            with _masked_output():
                __import__(wanted.module, fromlist=wanted.names)
        except BaseException:
            return "fails"
        finally:
            stop_listening()
        orchs_folder = f"{Path(__file__).parents[1]}/"
        traces = {
            "starts a process": processes.has_children(),
            "starts a thread": _lasting_threads() > 1,
            "leaves a file open": psutil.Process().num_fds() > descriptors,
            "makes a temporary file": bool(os.listdir(self._scratch)),
            "sets up logging": bool(logging.root.handlers),
            "seeds a random generator": not self.generators.can_be_reseeded(),
            "imports the project's code": any(
                path.startswith(own_folders)
                and not path.startswith((orchs_folder, sys.prefix, sys.base_prefix))
                and "-packages/" not in path
                for path in sources
            ),
        }
        return next((trace for trace, is_there in traces.items() if is_there), None)

    def _start_afresh(self) -> NoReturn:
        """Start the slot again, to import only what has been safe."""
        processes.kill_children()
        self.close()
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, self._variables | {_LIMIT: str(len(self._loaded))})

    def learn_from(self, ended: Attempt) -> None:
        """Work out the fingerprints of the code that a member ran, which the next would again."""
        redirect = active()
        with suppress(OrchError, OSError):
            if redirect and (inputs := read_inputs(ended.folder)):
                for name in inputs.code.keys() - self._fingerprinted:
                    self._fingerprinted.add(name)
                    fingerprints.of_code(Path(redirect.orch_snapshot, name).read_bytes())

    def undo_variables(self) -> None:
        """In a fork that is to start a new Python: put the environment back as the slot got it."""
        os.environ.clear()
        os.environ.update(self._variables)

    def close(self) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
