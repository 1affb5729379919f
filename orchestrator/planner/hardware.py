"""GPUs and interconnects: the built-in ones, and those that a project or a file adds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from ..errors import UsageError, did_you_mean
from ..experiment import schema
from ..project.pyproject import read_toml, table_above
from ..text import shorten

T = TypeVar("T")
GB = 1 << 30
"""Memory is counted as GPUs are sold. Rates are in 10^9 bytes a second."""

Rate = Annotated[float, "a number from 0.001 to 1e9", lambda value: 1e-3 <= value <= 1e9]


@dataclass
class Link:
    """An interconnect, such as NVLink or InfiniBand."""

    gb_per_s: Rate = 0
    """For each GPU, in one direction."""


@dataclass
class Gpu:
    """A kind of GPU, with the names of its usual links `inside` a node and `between` nodes."""

    memory_gb: Rate = 0
    tflops: Rate = 0
    """The peak in bfloat16, without sparsity."""
    sustained_tflops: Rate = 0
    """Of large matrix products. By default, 80% of the peak."""
    fp8: bool = False
    memory_gb_per_s: Rate = 0
    per_node: schema.Positive = 8
    inside: str = "pcie5"
    between: str = "ib-ndr"


@dataclass(frozen=True)
class GpuCluster:
    """The GPUs of a job: their kind, how many there are, and how they are linked."""

    name: str
    gpu: Gpu
    gpus: int
    per_node: int
    inside: Link
    between: Link


def _load(kind: type[T], tables: Any, where: str, needed: tuple[str, ...]) -> dict[str, T]:
    """Load a TOML table of named GPUs or interconnects, which must have the `needed` keys."""
    if not isinstance(tables, Mapping):
        raise UsageError(
            f"{where} is {shorten(repr(tables))}, but must be a table with a table for each name."
        )
    loaded = {
        name.lower(): schema.load(kind, table, f"{where}.{name}.", closed=True)
        for name, table in tables.items()
    }
    for name, item in loaded.items():
        if missing := [key for key in needed if not getattr(item, key)]:
            raise UsageError(
                f"{where}.{name} lacks {', '.join(missing)}. Add what the data sheet says."
            )
    return loaded


def _choose(name: str, known: Mapping[str, T], what: str) -> tuple[str, T]:
    """Return the full name and the value that `name` means. `h100` is enough for `h100-80gb`."""
    name = name.lower()
    matches = (
        [name]
        if name in known
        else [candidate for candidate in known if candidate.startswith(f"{name}-")]
    )
    if len(matches) != 1:
        raise UsageError(
            f"There is no {what} {shorten(name)!r}.{did_you_mean(name, known)} There are: "
            f"{', '.join(known)}. Add your own under [tool.orch.{what.lower()}s.NAME] in "
            "pyproject.toml, or with --hardware FILE.toml."
        )
    return matches[0], known[matches[0]]


@dataclass
class Hardware:
    """The known kinds of GPU and interconnect, by name."""

    gpus: dict[str, Gpu] = field(default_factory=dict)
    links: dict[str, Link] = field(default_factory=dict)

    def add(self, tables: Mapping[str, Any], prefix: str) -> "Hardware":
        """Add the tables `gpus` and `interconnects`. Errors put `prefix` before a key."""
        gpus, links = tables.get("gpus", {}), tables.get("interconnects", {})
        self.gpus |= _load(Gpu, gpus, f"{prefix}gpus", ("memory_gb", "tflops", "memory_gb_per_s"))
        self.links |= _load(Link, links, f"{prefix}interconnects", ("gb_per_s",))
        return self

    def add_file(self, path: Path) -> "Hardware":
        tables = read_toml(path)
        if unknown := tables.keys() - {"gpus", "interconnects"}:
            raise UsageError(
                f"{path} has {shorten(min(unknown))!r}. "
                "It takes [gpus.NAME] and [interconnects.NAME]."
            )
        return self.add(tables, f"{path}: ")

    @classmethod
    def built_in(cls) -> "Hardware":
        return cls().add_file(Path(__file__).with_suffix(".toml"))

    @classmethod
    def known_in(cls, folder: Path) -> "Hardware":
        """Return the built-in hardware, with what the project of that folder adds."""
        hardware = cls.built_in()
        root, table = table_above(folder.resolve()) or (folder, None)
        if isinstance(table, dict):
            hardware.add(table, f"{root / 'pyproject.toml'}: tool.orch.")
        return hardware

    def cluster(
        self, gpu: str, gpus: int, per_node: int | None = None, interconnect: str | None = None
    ) -> GpuCluster:
        """Return `gpus` GPUs of a kind, with its usual nodes and links unless others are given."""
        name, kind = _choose(gpu, self.gpus, "GPU")
        _, inside = _choose(kind.inside, self.links, "interconnect")
        _, between = _choose(interconnect or kind.between, self.links, "interconnect")
        return GpuCluster(name, kind, gpus, per_node or kind.per_node, inside, between)
