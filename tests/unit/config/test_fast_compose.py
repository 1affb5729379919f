"""The fast path of composition against Hydra, OmegaConf, Dora and PyYAML. FUZZ_SEEDS=0:500 tries more trees."""

import copy
import enum
import itertools
import os
import random
import sys
import tracemalloc
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hydra
import pytest
import yaml
from dora.hydra import HydraMain
from dora_oracle import IS_HYDRA_1_3
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from orchestrator.config import nodes
from orchestrator.config.builtin import builtin_root
from orchestrator.config.compose import UNSPECIFIED, Composer
from orchestrator.config.equivalent_xps import Fingerprints, fingerprint
from orchestrator.config.fast import edits
from orchestrator.config.fast.interpolations import Unsure
from orchestrator.config.fast.resolution import Resolution
from orchestrator.config.hydra_loader import HydraSession
from orchestrator.config.overriding import apply_overrides
from orchestrator.config.settings import load_settings
from orchestrator.config.signature import changes, digest, share_clock
from orchestrator.errors import UsageError
from orchestrator.experiment import config as configs
from orchestrator.experiment.config import from_yaml, in_scope, resolved, to_yaml
from orchestrator.project.project import Project
from orchestrator.scheduling.expand import Declared, expand

sys.path.insert(0, str(Path(__file__).parents[3] / "scripts"))
import bench_tree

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


@pytest.fixture(scope="module", autouse=True)
def registered():
    resolvers = {
        "t.pair": lambda a, b: f"{a!r}|{b!r}",
        "t.tuple": lambda *args: tuple(map(str, args)),
        "t.root": lambda *, _root_: _root_.seed,
        "t.count": lambda numbers=itertools.count(): next(numbers),  # noqa: B008
        "t.env": lambda name: os.environ.get(name),
    }
    for name, function in resolvers.items():
        OmegaConf.register_new_resolver(name, function)
    OmegaConf.register_new_resolver("t.cached", lambda value: f"<{value}>", use_cache=True)
    bench_tree.register_resolvers()
    store = ConfigStore.instance()
    before = copy.copy(store.repo)
    store.store("t_typed", Typed, package="typed")
    yield
    store.repo = before
    for name in [*resolvers, "t.cached", "bench_mul", "bench_div"]:
        OmegaConf.clear_resolver(name)


def project_with(root, files):
    for name, text in files.items():
        (root / "config" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "config" / name).write_text(text)
    return Project(root, root / "config/config.yaml", root / "grids", main="m:main")


def dora_for(project, **options):
    def main(cfg): ...

    main.__module__ = (
        "dora.hydra"  # Dora wants an importable module, and an absolute path makes it moot.
    )
    return HydraMain(
        main,
        project.config.stem,
        str(project.config.parent),
        **(options or {"version_base": "1.3"}),
    )


def outcome(composer, overrides):
    """As text, which tells 1 from 1.0 and True, equates NaN with itself, and shows the order of keys."""
    try:
        xp = composer.compose(overrides)
    except UsageError as error:
        return str(error)
    except (
        AttributeError
    ) as error:  # OmegaConf's own, for a mapping merged into an optional dataclass that is null.
        return error.full_key
    assert repr(xp.frozen) == repr(in_scope(xp.config, composer.exclude))
    return repr((xp.digest, xp.overrides, xp.delta, xp.config, OmegaConf.to_container(xp.cfg)))


def places(data, prefix=""):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield f"{prefix}{key}"
        if isinstance(value, dict | list):
            yield from places(value, f"{prefix}{key}.")


class Fuzz:
    """A random tree of configs, and random overrides for it."""

    SCALARS = (0, 1, 1.0, True, False, None, 2, 0.5, "a", "1", "RED", "x y", "")
    TEXTS = "0 1 1.0 true 2 0.5 1e-3 nan null a BLUE 07 '1' \"\" [] [1,2] [1.0,2] [a,'b'] [nan] [[1],{a:1}] {} ??? '\\???'"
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


@pytest.fixture
def fuzz(request, tmp_path, monkeypatch):
    monkeypatch.setenv("FUZZ_SET", "12")
    fuzz = Fuzz(request.param)
    fuzz.project = project_with(tmp_path, fuzz.files())
    return fuzz


@pytest.mark.parametrize("fuzz", SEEDS, indirect=True)
def test_random_trees_compose_as_in_hydra_and_sign_as_in_dora(fuzz):
    fast, slow = Composer(fuzz.project), Composer(fuzz.project, fast=False)
    dora = dora_for(fuzz.project) if fuzz.tame else None
    keys, choices = list(places(OmegaConf.to_container(slow.defaults))), fuzz.choices()
    for number in range(6):
        overrides = [*fuzz.overrides(keys), *choices * (number % 2)]
        found = outcome(fast, overrides)
        assert found == outcome(slow, overrides), overrides
        if dora and found.startswith("(") and number < 4:
            try:
                xp = dora.get_xp(overrides)
            except (
                Exception
            ):  # Dora can't remove a key, or change its shape. Its failure leaves a path behind.
                sys.modules["dora.hydra"]._compare_config.__defaults__[0].clear()
                continue
            if not any(isinstance(value, Color) for _, value in xp.delta):
                assert found.startswith(f"('{xp.sig}"), overrides


@pytest.mark.parametrize("fuzz", SEEDS, indirect=True)
def test_many_overrides_do_what_they_do_to_omegaconfs_objects(fuzz, monkeypatch):
    """Hydra's last step alone is quick enough to be the oracle for many more cases."""
    composer, choices = Composer(fuzz.project), fuzz.choices()
    starts = [([], composer.compose([])), (choices, composer.compose(choices))]
    untouched = [repr(start.config) for _, start in starts]
    monkeypatch.setattr(composer, "_load", lambda *args: pytest.xfail())
    taken = 0
    for _ in range(60):
        chosen, start = fuzz.pick(starts)
        values = list(
            {
                one.partition("=")[0]: one for one in fuzz.overrides(list(places(start.config)))
            }.values()
        )
        try:
            xp = composer.compose([*chosen, *values])
        except (UsageError, pytest.xfail.Exception):
            continue
        taken += xp.path == "fast"
        base, cfg = xp._variant.base, copy.deepcopy(start.cfg)
        apply_overrides(OverridesParser.create().parse_overrides(values), cfg)
        config = OmegaConf.to_container(cfg, enum_to_str=True)
        assert repr(xp.config) == repr(config), values
        assert repr(xp.frozen) == repr(in_scope(config, composer.exclude)), values
        if xp.path == "fast":
            share_clock(base.cfg, cfg, base.config)
            expected = list(changes(base.cfg, cfg, base.config, config, composer.exclude))
            found = composer._plain_changes(xp._variant)
            assert (repr(found), digest(found)) == (repr(expected), digest(expected)), values
        key = fuzz.pick(list(config))
        try:
            expected = {key: resolved(cfg, key)}
        except UsageError:
            with pytest.raises(UsageError):
                xp.resolved([key])
        else:
            assert repr(xp.resolved([key])) == repr(expected), values
    assert [repr(start.config) for _, start in starts] == untouched
    assert taken >= 15 or "FUZZ_SEEDS" in os.environ


def random_texts(seed, pieces, count, most=6):
    chance = random.Random(seed)
    return ["".join(chance.choices(pieces, k=chance.randint(1, most))) for _ in range(count)]


NUMBERS = [
    *"0 1 07 1_0 _ . e E3 - + inf NaN null True a /".split(),
    " ",
    ",",
    "'",
    '"',
    "[",
    "]",
    ":",
    "\\",
]  # noqa: SIM905


def test_override_values_are_read_as_hydra_reads_them():
    parser, read = OverridesParser.create(), 0
    for text in random_texts(SEEDS.start, NUMBERS, 150 * len(SEEDS), 4):
        for written in (text, f"[{text}]"):
            if edits._SCALAR.fullmatch(written) or edits._FLAT_LIST.fullmatch(written):
                assert repr(edits.parse(f"k={written}").value) == repr(
                    parser.parse_override(f"k={written}").value()
                )
                read += 1
    assert read > 40 * len(SEEDS)


def test_interpolations_are_read_as_omegaconf_reads_them():
    pieces = [
        *NUMBERS,
        "${a}",
        "${ b.c }",
        "${b[c]}",
        "${.a}",
        "${",
        "}",
        "$",
        "${b.${d}}",
        "${t.pair:1,x}",
        "{",
    ]
    data, read = {"a": 1.5, "b": {"c": None}, "d": "c"}, 0
    for text in random_texts(SEEDS.start, pieces, 300 * len(SEEDS), 4):
        for written in (
            text + "${a}",
            f"${{t.pair:{text},0}}",
            f"${{t.pair:0,'{text}'}}",
            f"${{{text}}}",
        ):
            try:
                value = Resolution(data, {}, {}).plain(("x",), written)
            except Unsure:
                continue
            if read < 200 * len(SEEDS):
                assert repr(value) == repr(OmegaConf.create({**data, "x": written}).x), written
                read += 1
    assert read == 200 * len(SEEDS)


SMALL = {
    "config.yaml": "defaults: [_self_, t_typed, {net: a}, {optional local: mine}]\nseed: 0\nrun: r${seed}\n"
    "root: ${oc.env:FAST_ROOT,/r}\npath: ${root}/${run}\ntable: {a: 1}\nalias: ${table}\nsizes: [1, 2]\nopen: ???\n",
    "net/a.yaml": "dim: 1\nboth: ${t.pair:${.dim},${seed}}\n",
    "net/b.yaml": "dim: 2\n",
    "extra/a.yaml": "x: ${seed}\n",
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    project = project_with(tmp_path_factory.mktemp("small"), SMALL)
    return Composer(project), Composer(project, fast=False)


@pytest.mark.parametrize(
    ("overrides", "path"),
    [
        ('seed=1 net.dim=1.0 root="a,b" sizes=[3,x] table.a=null open=2', "fast"),
        ("+new.key=[1] ++seed=1.0 sizes.1=nan table={a:2} run=${seed} ~open", "fast"),
        ("net=b +extra=a seed=2 extra.x=é", "fast"),
        (
            "typed.count='3' typed.rate=1 typed.color=BLUE typed.sizes=['4'] seed=2 typed.inner.note=1",
            "fast",
        ),
        ("run=${t.root:} seed=3", "omegaconf"),
        ("++alias.a=2", "hydra"),
        ("hydra.job.name=x", "hydra"),
        ("+k=1 k=2", "hydra"),
        ("seed=int(1.5)", "hydra"),
        *[
            (wrong, None)
            for wrong in ("sed=1", "typed.count=x", "typed.fixed.size=2", "+seed=1", "run=${no}")
        ],
    ],
)
def test_each_kind_of_override_takes_its_path(small, overrides, path):
    fast, slow = small
    assert (found := outcome(fast, overrides.split())) == outcome(slow, overrides.split())
    assert fast.compose(overrides.split()).path == path if path else not found.startswith("(")


def test_a_sweep_composes_once_for_each_choice_reads_each_file_once_and_stays_small(
    tmp_path, monkeypatch
):
    project = Project(
        tmp_path, bench_tree.write_tree(tmp_path / "config"), tmp_path / "grids", main="m:main"
    )
    calls, compose, read = [], HydraSession.compose, configs.read_checked
    monkeypatch.setattr(
        HydraSession, "compose", lambda *args: calls.append(str(args[1])) or compose(*args)
    )
    monkeypatch.setattr(configs, "read_checked", lambda path: calls.append(path) or read(path))
    declared = [Declared(bench_tree.overrides(number)) for number in range(300)]
    expand(project, declared[:4], {})
    tracemalloc.start()
    wanted = expand(project, declared, {})
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(wanted) == 300 and {one.composed.path for one in wanted} == {"fast"}
    assert len(calls) == len(set(calls)) and sum(isinstance(call, str) for call in calls) == len(
        bench_tree.CHOICES
    )
    assert size / 300 < 4000
    theirs = dora_for(project).get_xp(declared[7].overrides)
    assert (wanted[7].xp.sig, repr(wanted[7].composed.config)) == (theirs.sig, repr(theirs.cfg))


def test_the_built_in_project_takes_the_fast_path_with_the_same_settings():
    project = Project(
        builtin_root(), builtin_root() / "config/config.yaml", builtin_root() / "grids"
    )
    composer = Composer(project)
    for value in ("1", "1.0"):
        xp = composer.compose(
            [f"optim.lr={value}", "seed=3", "optim.epochs=${seed}", "slurm.gpus=0"]
        )
        assert xp.path == "fast" and repr(xp.settings(project)) == repr(load_settings(xp.cfg))
    with pytest.raises(UsageError, match=r"optim\.lr is True"):
        composer.compose(["optim.lr=true", "seed=3", "optim.epochs=${seed}"]).settings(project)


def test_no_answer_is_stale_after_a_file_changes(tmp_path):
    project = project_with(tmp_path, SMALL)
    composer, file = Composer(project), tmp_path / "config/net/a.yaml"
    first, times = composer.compose(["net.dim=5"]), file.stat()
    file.write_text(file.read_text().replace("dim: 1", "dim: 5"))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert (first.delta, composer.compose(["net.dim=5"]).delta) == ([["net.dim", 5]], [])
    project_with(tmp_path, {"local/mine.yaml": "x: 1\n"})
    assert composer.compose([]).config["local"] == {"x": 1} and "local" in composer.groups
    file.unlink()
    for _ in range(2):
        with pytest.raises(UsageError, match="no option 'a'"):
            composer.compose([])
    assert first.cfg.net.dim == 5 and "local" not in first.config


def test_no_answer_is_stale_after_the_environment_changes(tmp_path, monkeypatch):
    composer = Composer(project_with(tmp_path / "values", SMALL))
    before = composer.compose(["root=/r", "seed=1"])
    monkeypatch.setenv("FAST_ROOT", "/other")
    assert (
        composer.compose(["root=/r", "seed=1"]).delta
        == [["seed", 1], ["root", "/r"]]
        != before.delta
    )
    assert composer.compose([]).resolved(["path"]) == {"path": "/other/r0"}


@pytest.mark.skipif(not IS_HYDRA_1_3, reason="Hydra 1.4 calls no resolver in a defaults list")
def test_no_choice_is_stale_after_the_environment_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("FAST_NET", "a")
    files = {**SMALL, "config.yaml": "defaults: [_self_, {net: '${t.env:FAST_NET}'}]\nseed: 0\n"}
    composer = Composer(project_with(tmp_path / "choice", files))
    monkeypatch.setenv("FAST_NET", "b")
    assert composer.compose(["seed=1"]).config["net"] == {"dim": 2}


def test_impure_resolvers_run_for_each_xp_and_cached_ones_follow_their_arguments(tmp_path):
    project = project_with(tmp_path, {"config.yaml": "x: 0\nn: ${t.count:}\n"})
    composer = Composer(project)
    first, second = composer.compose(["x=1"]), composer.compose(["x=1"])
    assert first.path == "fast" and first.digest != second.digest
    project_with(tmp_path, {"config.yaml": "x: 0\nn: ${t.cached:${x}}\n"})
    assert (
        len(
            {composer.compose(["x=1"]).digest[:8] for _ in range(2)}
            | {dora_for(project).get_xp(["x=1"]).sig}
        )
        == 1
    )


@pytest.mark.parametrize(
    "version_base",
    ["1.1" if IS_HYDRA_1_3 else "1.3", None, UNSPECIFIED],
    ids=["oldest", "None", "unspecified"],
)
def test_the_options_for_dora_projects(tmp_path, version_base):
    (tmp_path / "config").mkdir()
    ConfigStore.instance().store("t_stored", {"x": 0, "y": 0, "dora": {"exclude": "no list"}})
    project = Project(tmp_path, tmp_path / "config/t_stored", tmp_path / "grids")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        xp = Composer(project, exclude=["y"], version_base=version_base, job_name="train").compose(
            ["x=1", "y=1"]
        )
    assert (xp.path, xp.delta, xp.frozen, caught) == ("fast", [["x", 1]], {"x": 1}, [])
    assert hydra.core.utils.JobRuntime().get("name") == "train"


def test_a_structured_primary_config_converts_and_validates(tmp_path):
    @dataclass
    class Primary(Typed):
        seed: int = 0

    (tmp_path / "config").mkdir()
    ConfigStore.instance().store("t_primary", Primary)
    project = Project(tmp_path, tmp_path / "config/t_primary", tmp_path / "grids")
    fast, slow = Composer(project), Composer(project, fast=False)
    overrides = ["seed='4'", "name=1", "color=2", "+new=[1]", "free.a=x", "weights.a=2"]
    assert (
        outcome(fast, overrides) == outcome(slow, overrides)
        and fast.compose(overrides).path == "fast"
    )
    assert outcome(fast, ["seed=null"]) == outcome(slow, ["seed=null"])


def test_stored_configs_are_written_and_read_as_pyyaml_does():
    chance = random.Random(SEEDS.start)
    pieces = [
        *NUMBERS,
        "#",
        "é",
        "? ",
        "- ",
        ": ",
        "no",
        "Y",
        "~",
        "{}",
        "&",
        "*",
        "${a}",
        "2020-01-01",
        "<<",
        "=",
    ]
    texts = [*random_texts(SEEDS.start, pieces, 400, 3), "", "a\nb", "\x85", "k" * 130, "\t"]
    others = [
        None,
        True,
        0,
        -7,
        10**40,
        0.5,
        -0.0,
        1e-5,
        1.5e300,
        float("nan"),
        float("inf"),
        -float("inf"),
    ]

    def value(depth):
        if depth < 4 and chance.random() < 0.4:
            return (
                mapping(depth)
                if chance.random() < 0.5
                else [value(depth + 1) for _ in range(chance.randint(0, 3))]
            )
        return chance.choice(chance.choice([texts, others]))

    def mapping(depth):
        keys = [
            chance.choice(["a", "b", "c_1"] if chance.random() < 0.9 else [*texts, 1])
            for _ in range(3)
        ]
        return {key: value(depth + 1) for key in keys[: chance.randint(0, 3)]}

    for _ in range(200 * len(SEEDS)):
        config = mapping(0)
        text = to_yaml(config)
        assert text == configs._dump(config) and repr(from_yaml(text)) == repr(config)
    for text in (
        "a:\n",
        "a: 010\n",
        "a: 1 # b\n",
        "a:\n  - 1\n",
        "a: x\n  y\n",
        "a: 1",
    ):
        assert from_yaml(text) == yaml.safe_load(text)
    from_yaml("a: []\n")["a"].append(1)
    assert from_yaml("a: []\n") == {"a": []}


def test_fingerprints_ignore_order_and_the_type_of_whole_numbers():
    shared, prints = {"b": [1, {"c": 2.0}]}, Fingerprints()
    assert prints.of({"a": shared, "d": 1}) == fingerprint({"d": 1.0, "a": {"b": [1.0, {"c": 2}]}})
    assert (
        len({prints.of({"a": shared, "d": value}) for value in (1, True, "1", [1], {}, None, 1.5)})
        == 7
    )


def test_the_private_names_of_omegaconf_are_where_they_were():
    constraints = nodes.constraints_of(OmegaConf.structured(Typed))
    assert constraints["count",].convert("3") == 3
    assert constraints["sizes",].convert_list(["1"]) == [1]
    assert constraints["fixed",].locked
    data = {"a": [1, {"b": None}, []], "c": "${a}", "d": "???", "e": {"f": 0.5, "g": {}}}
    assert nodes.constraints_of(OmegaConf.create(data)) == {}
    traits = [nodes.resolver_named(name)[1:] for name in ("t.pair", "t.cached", "t.root")]
    assert traits == [(False, False), (True, False), (False, True)]
