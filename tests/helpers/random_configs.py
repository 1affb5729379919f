"""Random configs, overrides and texts, on which composing must agree with Hydra."""

import copy
import enum
import itertools
import os
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from orchestrator.config import nodes

SEEDS = range(*map(int, os.environ.get("FUZZ_SEEDS", "0:3").split(":")))


class Color(enum.Enum):
    RED = 1
    BLUE = 2


@dataclass
class Inner:
    depth: int = 2
    note: str | None = None


@dataclass(frozen=True)
class Fixed:
    size: int = 1


@dataclass
class Typed:
    count: int = 1
    rate: float = 0.5
    name: str = "n"
    flag: bool = False
    color: Color = Color.RED
    path: Path = Path("/p")
    either: int | str = 1
    anything: Any = Color.BLUE
    as_float: float = "${seed}"
    as_text: str = "${.count}"
    sizes: list[int] = field(default_factory=lambda: [1, 2])
    colors: list[Color] = field(default_factory=lambda: [Color.RED])
    weights: dict[str, float] = field(default_factory=lambda: {"a": 1.0})
    free: dict[str, Any] = field(default_factory=lambda: {"a": 1})
    inner: Inner = field(default_factory=Inner)
    absent: Inner | None = None
    fixed: Fixed = field(default_factory=Fixed)


def registering():
    """Register the resolvers and the structured config that the random configs use."""
    numbers = itertools.count()
    register = getattr(OmegaConf, nodes.REGISTERING_METHODS[0])
    resolvers = {
        "t.pair": lambda a, b: f"{a!r}|{b!r}",
        "t.tuple": lambda *args: tuple(map(str, args)),
        "t.root": lambda *, _root_: _root_.seed,
        "t.count": lambda: next(numbers),
        "t.env": lambda name: os.environ.get(name),
    }
    for name, function in resolvers.items():
        register(name, function)
    register("t.cached", lambda value: f"<{value}>", use_cache=True)
    store = ConfigStore.instance()
    before = copy.copy(store.repo)
    store.store("t_typed", Typed, package="typed")
    yield
    store.repo = before
    for name in [*resolvers, "t.cached"]:
        OmegaConf.clear_resolver(name)


def places(data, prefix=""):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield f"{prefix}{key}"
        if isinstance(value, dict | list):
            yield from places(value, f"{prefix}{key}.")


class Fuzz:
    """A random tree of configs, and random overrides for it."""

    SCALARS = (0, 1, 1.0, True, False, None, 2, 0.5, "a", "1", "RED", "x y", "")
    TEXTS = "0 1 1.0 true 2 0.5 1e-3 nan null a BLUE 07 '1' \"\" [] "
    TEXTS += "[1,2] [1.0,2] [a,'b'] [nan] [[1],{a:1}] {} ??? '\\???'"
    MAPPINGS = "{a:1} {a:{b:2}} {k0:5} {k1:[1]} {k0:???} {depth:3} [RED]"

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.chance = self.random.choice, lambda p: self.random.random() < p
        self.tame = seed % 2 == 0
        """Dora can read it: every value resolves."""
        self.targets = [
            "seed",
            "word",
            "table",
            "table.a",
            "table.${word}",
            "sizes",
            "sizes[0]",
            "alias.b",
        ]
        self.is_typed = seed % 3 != 0
        if self.is_typed:
            self.targets += [
                "typed.count",
                "typed.color",
                "typed.as_float",
                "typed.either",
                "typed.inner.depth",
            ]

    def interpolation(self):
        one, other = self.pick(self.targets), self.pick(self.targets)
        forms = [f"${{{one}}}"] * 5 + [
            f"${{{one}}}-${{{other}}}",
            f"${{t.pair:${{{one}}}, '${{{other}}}'}}",
        ]
        forms += [
            "${oc.env:FUZZ_SET}",
            f"${{oc.env:FUZZ_UNSET,${{{one}}}}}",
            "${oc.decode:${oc.env:FUZZ_SET}}",
        ]
        forms += [
            f"${{oc.select:new.a,${{{one}}}}}",
            "${oc.select:table.c,3}",
            "${t.cached:1}",
            "\\${seed}",
        ]
        if not self.tame:
            forms += [
                "${oc.env:FUZZ_UNSET}",
                "${hydra:job.name}",
                "${now:%Y}",
                f"${{{one}}}/${{t.count:}}",
                "${needed}",
                "${t.tuple:${seed}}",
            ]
        if self.chance(0.02):
            return self.pick(["${t.root:}", "${t.cached:${seed}}", "${oc.dict.keys:table}"])
        return self.pick(forms)

    def value(self, depth):
        if self.chance(0.4):
            return self.interpolation()
        if depth < 2 and self.chance(0.35):
            return (
                self.mapping(depth + 1)
                if self.chance(0.5)
                else [self.value(depth + 1) for _ in range(2)]
            )
        return self.pick(
            [float("nan"), {}, *["???"] * (not self.tame)] if self.chance(0.1) else self.SCALARS
        )

    def mapping(self, depth=0, place=None):
        data = {f"k{i}": self.value(depth) for i in range(self.random.randint(1, 3))}
        if self.chance(0.4):
            data["near"] = "${.k0}"
        if place:
            self.targets.append(f"{place}.k0")
        return data

    def files(self):
        def file(data, defaults=None, package=None):
            text = yaml.safe_dump(
                {**({"defaults": defaults} if defaults else {}), **data}, sort_keys=False
            )
            return f"# @package {package}\n" * bool(package) + text

        files = {}
        for option in "ab":
            files[f"net/head/act/{option}.yaml"] = file(self.mapping())
            files[f"net/head/{option}.yaml"] = file(self.mapping(), [{"act": "a"}, "_self_"])
            files[f"net/{option}.yaml"] = file(
                self.mapping(place=option == "b" and "net"), ["_self_", {"head": "a"}]
            )
            files[f"moved/{option}.yaml"] = file(self.mapping(), package="else.where")
            files[f"tied/{option}.yaml"] = file({"which": option})
            files[f"extra/{option}.yaml"] = file(
                {"seed": 4, "more": self.mapping()}, package="_global_"
            )
        own = {
            "seed": 0,
            "word": "a",
            "table": {"a": 1, "b": 2},
            "sizes": [1, 2],
            "alias": "${table}",
        }
        own |= {
            "needed": 1 if self.tame else "???",
            "top": self.mapping(place="top"),
            "log": self.mapping(),
        }
        own |= {"last": self.mapping(), "slurm": {"comment": self.interpolation()}}
        own["dora"] = {
            "exclude": self.random.sample(
                ["log.*", "log", "top.k1", "*.near", "alias.a", "word"], 2
            )
        }
        defaults = [
            "_self_",
            {"net": "a"},
            {"moved": "a"},
            {"tied": "${net}"},
            *["t_typed"] * self.is_typed,
        ]
        return {**files, "config.yaml": file(own, defaults)}

    def choices(self):
        forms = [
            "net=b",
            "net/head=b",
            "net/head/act=b",
            "moved=b",
            "+extra=a",
            "+moved@twice=b",
            "~moved",
        ]
        return self.random.sample(forms, self.pick([1, 2]))

    def overrides(self, keys):
        made = []
        for _ in range(self.pick([1, 1, 2, 3])):
            form = self.pick([""] * 8 + ["+", "+", "++", "~"])
            key = self.pick(
                ["seed", "word", "table.a", "table.b", "sizes"] if self.chance(0.3) else keys
            )
            if ("+" in form and self.chance(0.7)) or self.chance(0.03):
                key = self.pick(
                    ["new", "new.a", "table.c", f"{key}.a", f"{key}.x.y", "hydra.job.name"]
                )
            text = self.pick((self.MAPPINGS if self.chance(0.12) else self.TEXTS).split())
            text = "b" if key == "word" and self.chance(0.8) else text
            if self.chance(0.15):
                text = self.pick(['"{}"', '["{}",2]']).format(self.interpolation())
            made.append(f"~{key}" if form == "~" else f"{form}{key}={text}")
        return made


def random_texts(seed, pieces, count, most=6):
    chance = random.Random(seed)
    return ["".join(chance.choices(pieces, k=chance.randint(1, most))) for _ in range(count)]


NUMBERS = [*"01_.e-+a/ ,'\"[]:\\", "07", "1_0", "E3", "inf", "NaN", "null", "True"]
