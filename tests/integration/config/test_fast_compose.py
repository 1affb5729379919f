"""The fast path against Hydra and Dora. FUZZ_SEEDS=0:500 tries more random configs."""

import copy
import os
import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import hydra
import pytest
from allocations import allocations
from dora.hydra import HydraMain
from dora_oracle import IS_HYDRA_1_3
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from random_configs import (
    SEEDS,
    Color,
    Fuzz,
    Typed,
    places,
    registering,
)
from support import REPOSITORY

from orchestrator.config.builtin import builtin_root
from orchestrator.config.compose import UNSPECIFIED, Composer
from orchestrator.config.hydra_loader import HydraSession
from orchestrator.config.overriding import apply_overrides
from orchestrator.config.settings import load_settings
from orchestrator.config.signature import changes, digest, share_clock
from orchestrator.errors import UsageError
from orchestrator.experiment import config as configs
from orchestrator.experiment.config import from_dictconfig, in_scope, resolved
from orchestrator.project.project import Project
from orchestrator.scheduling.expand import Declared, expand


@pytest.fixture(scope="module", autouse=True)
def registered():
    yield from registering()


def project_with(root, files):
    for name, text in files.items():
        (root / "config" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "config" / name).write_text(text)
    return Project(root, root / "config/config.yaml", root / "grids", main="m:main")


def dora_for(project, **options):
    def main(cfg): ...

    main.__module__ = "dora.hydra"  # Dora wants a module that it can import.
    return HydraMain(
        main,
        project.config.stem,
        str(project.config.parent),
        **(options or {"version_base": "1.3"}),
    )


def outcome(composer, overrides):
    """The XP as text, which tells 1 from 1.0, equates NaN with itself, and shows key order."""
    try:
        xp = composer.compose(overrides)
    except UsageError as error:
        return str(error)
    except AttributeError as error:  # OmegaConf's, for a mapping merged into a null dataclass.
        return error.full_key
    assert repr(xp.frozen) == repr(in_scope(xp.config, composer.exclude))
    return repr((xp.digest, xp.overrides, xp.delta, xp.config, OmegaConf.to_container(xp.cfg)))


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
            except Exception:
                # Dora can't remove a key, or change its shape. Its failure leaves a path behind.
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
        config = from_dictconfig(cfg, enum_to_str=True)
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


SMALL = {
    "config.yaml": "defaults: [_self_, t_typed, {net: a}, {optional local: mine}]\n"
    "seed: 0\nrun: r${seed}\n"
    "root: ${oc.env:FAST_ROOT,/r}\npath: ${root}/${run}\n"
    "table: {a: 1}\nalias: ${table}\nsizes: [1, 2]\nopen: ???\n",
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
            "typed.count='3' typed.rate=1 typed.color=BLUE typed.sizes=['4'] "
            "seed=2 typed.inner.note=1",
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
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")
    import bench_tree

    bench_tree.register_resolvers()
    project = Project(
        tmp_path, bench_tree.write_tree(tmp_path / "config"), tmp_path / "grids", main="m:main"
    )
    assert project.store  # Finding the XP folder reads the primary config by itself.
    calls, compose, read = [], HydraSession.compose, configs.read_checked
    monkeypatch.setattr(
        HydraSession, "compose", lambda *args: calls.append(str(args[1])) or compose(*args)
    )
    monkeypatch.setattr(configs, "read_checked", lambda path: calls.append(path) or read(path))
    declared = [Declared(bench_tree.overrides(number)) for number in range(600)]
    expand(project, declared[:4], {})
    size = allocations(lambda xps: expand(project, xps, {}), declared[:300], declared[300:]).kept
    wanted = expand(project, declared[:300], {})
    assert len(wanted) == 300 and {xp.composed.path for xp in wanted} == {"fast"}
    assert [call for call, count in Counter(calls).items() if count > 1] == []
    assert sum(isinstance(call, str) for call in calls) == len(bench_tree.CHOICES)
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


def test_impure_resolvers_leave_signatures_alone_and_cached_ones_follow_their_arguments(tmp_path):
    project = project_with(tmp_path, {"config.yaml": "x: 0\nn: ${t.count:}\n"})
    composer = Composer(project)
    first, second = composer.compose(["x=1"]), composer.compose(["x=1"])
    assert first.path == "fast" and first.digest == second.digest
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


def test_a_variable_switches_the_fast_path_off(small, monkeypatch):
    fast, _ = small
    monkeypatch.setenv("ORCH_FAST_COMPOSE", "0")
    switched = Composer(fast.location).compose(["seed=1"])
    assert (switched.path, switched.digest) == ("hydra", fast.compose(["seed=1"]).digest)


@pytest.mark.skipif(IS_HYDRA_1_3, reason="Hydra 1.4 has added aliases")
def test_an_alias_is_left_to_hydra(tmp_path):
    text = "lr: 0\noptim: {lr: 0}\nhydra: {aliases: {lr: optim.lr}}\n"
    xp = Composer(project_with(tmp_path, {"config.yaml": text})).compose(["lr=1"])
    assert (xp.path, xp.delta) == ("hydra", [["optim.lr", 1]])
