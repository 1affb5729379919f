"""What a Hydra script's source tells without being run, which may cost seconds for torch."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import UsageError, did_you_mean
from ...text import some

MAX_BYTES = 1 << 20
_CONFIG_NAME_FLAG = re.compile(r" +(?:--config-name|-cn)(?:=| +)")
_PARAMETERS = ("config_path", "config_name", "version_base")
_AFFECTS_COMPOSING = re.compile(
    rb"ConfigStore|hydra_zen|SearchPathPlugin|register_(new_)?resolver"
    rb"|sys\.argv(\.(append|extend|insert)|\s*\+?=[^=])"
)
_REGISTERS = re.compile(rb"""register_(?:new_)?resolver\(\s*(?:name\s*=\s*)?["']([\w.-]+)["']""")


def module_file(folders: list[Path], module: str) -> Path | None:
    """The file of a module in one of these folders, found without importing anything."""
    for folder in folders:
        path = folder.joinpath(*module.split("."))
        for file in (Path(f"{path}.py"), path / "__init__.py"):
            if os.path.isfile(file):
                return file
    return None


class Script:
    """A Python file of the project. Its properties raise UsageError if it can't be parsed.

    Args:
        file: The file.
        root: The project's folder.
        function: The function to start, if the user has named one.
        config_name: The config to take in place of the decorator's, if the user has named one.
    """

    def __init__(
        self, file: Path, root: Path, function: str | None = None, config_name: str | None = None
    ) -> None:
        self.file, self.root, self.function = file, root, function
        self.config_name = config_name

    @classmethod
    def named(cls, root: Path, text: str) -> "Script":
        """The script that PATH or PATH:FUNCTION names. `--config-name NAME` may follow."""
        text, *config_names = _CONFIG_NAME_FLAG.split(text)
        config_name = config_names[-1].removesuffix(".yaml") if config_names else None
        path, _, function = text.rpartition(":")
        if not (path and function.isidentifier()):
            path, function = text, ""
        return cls(Path(os.path.normpath(root / path)), root, function or None, config_name)

    def __str__(self) -> str:
        return os.path.relpath(self.file, self.root)

    @property
    def name(self) -> str:
        """The shortest text for `named`: without a function or a config that is the usual one."""
        usual = str((self._written_arguments or {}).get("config_name")) if self.config_name else ""
        if self.config_name in (None, usual.removesuffix(".yaml")):
            return self._path_and_function
        return f"{self._path_and_function} --config-name {self.config_name}"

    @property
    def flags(self) -> list[str]:
        """What Hydra's command line gets, before the overrides."""
        return [f"--config-name={self.config_name}"] if self.config_name else []

    @property
    def _path_and_function(self) -> str:
        with suppress(UsageError):
            if self.function and self.to_call == Script(self.file, self.root).to_call:
                return str(self)
        return f"{self}:{self.function}" if self.function else str(self)

    @cached_property
    def _source(self) -> bytes:
        try:
            if self.file.stat().st_size > MAX_BYTES:
                raise UsageError(f"{self} is larger than {MAX_BYTES:,} bytes, the limit. Split it.")
            return self.file.read_bytes()
        except FileNotFoundError:
            others = [os.path.relpath(file, self.root) for file in self.file.parent.glob("*.py")]
            raise UsageError(
                f"There is no script {self} in {self.root}.{did_you_mean(str(self), others)} "
                "Give its path from there."
            ) from None
        except OSError as error:
            raise UsageError(f"{self} can't be read: {error.strerror}. Name a script.") from None

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        try:
            return list(ast.walk(ast.parse(self._source, str(self))))
        except (SyntaxError, ValueError, RecursionError) as error:
            raise UsageError(f"{self} is not valid Python: {error}. Mend it.") from None

    @cached_property
    def _imports(self) -> list[tuple[str, int, str]]:
        """Each imported thing's name here, how many dots lead its path, and that path."""
        imports = []
        for node in self._nodes:
            if isinstance(node, ast.Import):
                imports += [(alias.asname or alias.name, 0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                prefix = f"{node.module}." if node.module else ""
                for alias in node.names:
                    imports.append((alias.asname or alias.name, node.level, prefix + alias.name))
        return imports

    @cached_property
    def _packages(self) -> list[Path]:
        """The packages that the file is in, from the inside out."""
        packages = []
        for folder in self.file.parents:
            if folder == self.root or not os.path.isfile(folder / "__init__.py"):
                break
            packages.append(folder)
        return packages

    @cached_property
    def module(self) -> str | None:
        """Its name for `python -m`, if it imports its own package and so is meant for that."""
        top = self._packages[-1] if self._packages else None
        if any(dots for _, dots, _ in self._imports) and self.file.parent != self.root:
            top = top or self.root / Path(str(self)).parts[0]
        elif top is None or all(path.split(".")[0] != top.name for *_, path in self._imports):
            return None
        return ".".join(self.file.relative_to(top.parent).with_suffix("").parts)

    @property
    def import_folders(self) -> list[Path]:
        """Where its imports are looked for. Python would put the first at the head of its path."""
        first = self.file.parents[self.module.count(".")] if self.module else self.file.parent
        return list(dict.fromkeys([first, self.root, self.root / "src", self.file.parent]))

    def _file_of(self, dots: int, module: str, folders: list[Path]) -> Path | None:
        return module_file(list(self.file.parents[dots - 1 : dots]) if dots else folders, module)

    @cached_property
    def _decorators(self) -> list[ast.Call]:
        """The calls of `hydra.main`, under whatever name that is imported."""
        names = {"hydra.main"}
        for name, dots, path in self._imports:
            if not dots and path in ("hydra", "hydra.main", "hydra.main.main"):
                names.add(f"{name}.main" if path == "hydra" else name)
        calls = (node for node in self._nodes if isinstance(node, ast.Call))
        named = (call for call in calls if isinstance(call.func, ast.Name | ast.Attribute))
        return [call for call in named if ast.unparse(call.func) in names]

    @cached_property
    def _own_apps(self) -> dict[str, ast.Call]:
        """The decorator of each name that this file decorates."""
        apps = {}
        for node in self._nodes:
            match node:
                case ast.FunctionDef(name=name, decorator_list=decorators):
                    for call in self._decorators:
                        if call in decorators:
                            apps[name] = call
                case ast.Assign([ast.Name(name)], ast.Call(ast.Call() as call)):
                    if call in self._decorators:
                        apps[name] = call
        return apps

    @cached_property
    def _apps(self) -> list[str]:
        """The names of its decorated functions, or else of those that it imports."""
        if self._decorators:
            return list(self._own_apps)
        names = []
        for name, dots, path in self._imports:
            module, _, attribute = path.rpartition(".")
            file = self._file_of(dots, module, self.import_folders) if module else None
            with suppress(UsageError):
                if file and attribute in Script(file, self.root)._own_apps:
                    names.append(name)
        return names

    @cached_property
    def _started(self) -> set[str]:
        """The decorated functions that it calls without a config. "" is one that has no name."""
        started = set()
        for node in self._nodes:
            match node:
                case ast.Call(ast.Name(name), [], []) if name in self._apps:
                    started.add(name)
                case ast.Call(ast.Call(call), [], []) if call in self._decorators:
                    started.add("")
        return started

    def _takes_nothing(self, name: str) -> bool:
        functions = (node for node in self._nodes if isinstance(node, ast.FunctionDef))
        return any(node.name == name and not ast.unparse(node.args) for node in functions)

    @cached_property
    def to_call(self) -> str | None:
        """The function to call after importing it. None to run it as `__main__`.

        Raises:
            UsageError: It is no Hydra app, so running it might do anything.
        """
        apps, function = self._apps, self.function
        if not (apps or self._started):
            raise UsageError(
                f"{self} has no function with @hydra.main. To run it as a command, write "
                f"`orch sweep KEY=A,B -- python {self} --key {{KEY}}`, or use launcher.command."
            )
        if function and function not in apps and not self._takes_nothing(function):
            raise UsageError(
                f"{self} has no function {function!r} with @hydra.main. Name one of: {some(apps)}."
            )
        if function:
            return None if self._started == {function} else function
        if not self._started and len(apps) > 1:
            raise UsageError(
                f"{self} starts none of its Hydra apps, {some(apps)}. Name one: {self}:{apps[0]}."
            )
        return None if self._started else apps[0]

    def require_app(self) -> None:
        """Raise UsageError unless it is a Hydra app."""
        _ = self.to_call

    def is_app(self) -> bool:
        """Whether it is a Hydra app. Only a file that has the word is parsed."""
        with suppress(UsageError):
            if b"hydra" in self._source or self.function:
                self.require_app()
                return True
        return False

    @property
    def arguments(self) -> dict[str, Any] | None:
        """The decorator's arguments, as they count. None if only running the script can tell."""
        written = self._written_arguments
        if written and self.config_name:
            return written | {"config_name": self.config_name}
        return written

    @cached_property
    def _written_arguments(self) -> dict[str, Any] | None:
        with suppress(UsageError, ValueError, TypeError):
            named = self._own_apps.get(self.to_call or "")
            [call] = [named] if named else self._decorators
            nodes = dict(zip(_PARAMETERS, call.args, strict=False))
            nodes |= {str(keyword.arg): keyword.value for keyword in call.keywords}
            # What a missing `config_path` means depends on Hydra's version.
            if "config_path" in nodes and nodes.keys() <= set(_PARAMETERS):
                return {name: ast.literal_eval(node) for name, node in nodes.items()}
        return None

    def _imported_files(self, folders: list[Path]) -> Iterator[Path]:
        yield from (package / "__init__.py" for package in self._packages)
        for _, dots, path in self._imports:
            parts = path.split(".")
            for end in range(1, len(parts) + 1):
                if file := self._file_of(dots, ".".join(parts[:end]), folders):
                    yield file

    def _sources(self) -> Iterator[bytes]:
        """Its source, and that of each module of the project that it imports."""
        files, seen = [self.file], {self.file}
        for file in files:
            module = Script(file, self.root)
            with suppress(UsageError):  # The job reports it, if it does import that module.
                yield module._source
                imported = set(module._imported_files(self.import_folders))
                files += imported - seen
                seen |= imported

    def may_affect_composing(self) -> bool:
        """Whether it, or a module of the project that it imports, gives Hydra more to go by."""
        return any(map(_AFFECTS_COMPOSING.search, self._sources()))

    def resolver_names(self) -> set[str]:
        """The resolvers that it or those modules register, be it only once the app has started."""
        return {name.decode() for source in self._sources() for name in _REGISTERS.findall(source)}


def config_folder_of(file: Path, config_path: str | None) -> str | None:
    """Where Hydra looks for the configs of a function in this file."""
    if config_path is None or str(config_path).startswith("pkg://"):
        return config_path
    return os.path.normpath(os.path.join(os.path.realpath(file.parent), config_path))
