"""What a grid binds is what the user's code gets: values, and each form of override."""

import enum
from pathlib import Path

import numpy
import pytest
from bound_values import DEFAULTS, SPECIAL, WORDS, make_project
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from orchestrator import Launcher
from orchestrator.backends.foreground import Foreground
from orchestrator.config.overrides import to_overrides
from orchestrator.config.simplification import simplify
from orchestrator.errors import UsageError
from orchestrator.experiment.config import from_dictconfig, from_yaml
from orchestrator.experiment.xp import XP
from orchestrator.project.discovery import find_project
from orchestrator.scheduling.claims import claim, create_xp
from orchestrator.scheduling.expand import expand
from orchestrator.worker.context import Run
from orchestrator.worker.loading import runtime_config

GONE = object()


@pytest.fixture(scope="module")
def composer(tmp_path_factory):
    root = make_project(tmp_path_factory.mktemp("values")).root
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORCH_DIR", str(root / "outputs"))
        patch.delenv("ORCH_CLUSTER", raising=False)
        composer = find_project(root).composer()
        assert composer.location.store.folder.is_relative_to(root)
    return composer


def wanted_for(composer, *binds):
    launcher = Launcher(composer.groups)
    for bound in binds:
        launcher = launcher.bind(bound)
    launcher()
    [wanted] = expand(composer.location, launcher.declared, {})
    return wanted


def arrive(composer, *binds, recompose=True):
    """The config that the user's code gets. The stored overrides must give the same XP again."""
    project, wanted = composer.location, wanted_for(composer, *binds)
    create_xp(project, wanted)
    assert claim(project, wanted, None, Foreground(), "token")
    xp = XP(wanted.xp.folder)
    try:
        again = composer.compose(xp.overrides()) if recompose else wanted.composed
        assert (again.digest, again.drift_of(xp)) == (xp.identity.digest, {})
        assert repr(from_dictconfig(OmegaConf.load(xp.folder / "config.yaml"))) == repr(
            again.frozen
        )
        cfg = runtime_config(from_yaml(xp.latest().spec.config), Run(xp, project.root, {}))
        return OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    finally:
        xp.clear()


PIECES = st.sampled_from([*"\\\"' \n\r\t\x85\u2028,=:[]{}()#é$?a1", "${"])

TEXT = (
    st.text(max_size=8)
    | st.lists(PIECES, max_size=8).map("".join)
    | st.sampled_from(WORDS + SPECIAL)
)

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | TEXT

KEYS = TEXT | st.integers(-2, 2) | st.booleans() | st.floats(allow_nan=False)

VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=4) | st.dictionaries(KEYS, v, max_size=4), max_leaves=12
)


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(st.fixed_dictionaries(dict.fromkeys(["value", "sizes", "empty", "+new"], VALUES)))
@example({"value": WORDS, "+new": SPECIAL, "sizes": "???", "empty": "${now:%f}"})
def test_bound_values_arrive_intact(composer, values):
    # Text needs `literal` only where it holds `${` or ends in `???`.
    plain = {
        key: value
        for key, value in values.items()
        if "${" not in repr(value) and "???'" not in repr(value)
    }
    got = arrive(composer, Launcher.literal(values) | plain, recompose=False)
    stored = simplify(to_overrides(Launcher.literal(values), ()))
    assert simplify(stored) == stored  # Cheaper than composing again.
    assert repr({key: got[key.lstrip("+")] for key in values}) == repr(values)


class Kind(enum.Enum):
    large = 1


def test_other_types_arrive_as_pythons_own(composer):
    pairs = [
        (Path("/a b/é"), "/a b/é"),
        (numpy.float32(0.1), float(numpy.float32(0.1))),
        (numpy.longdouble(0.5), 0.5),
        (numpy.uint64(2**64 - 1), 2**64 - 1),
        (numpy.bool_(True), True),
        (numpy.str_("1e3"), "1e3"),
        (numpy.eye(2), [[1.0, 0.0], [0.0, 1.0]]),
        ((range(2), ()), [[0, 1], []]),
        (
            {numpy.int8(1): 0, numpy.float64(0.5): 0, Path("é"): 0, Kind.large: 0},
            {1: 0, 0.5: 0, "é": 0, "large": 0},
        ),
    ]
    assert repr(arrive(composer, {"value": [bound for bound, _ in pairs]})["value"]) == repr(
        [got for _, got in pairs]
    )


@pytest.mark.parametrize(
    ("binds", "changed"),
    [
        (
            [{"value": "é${nested.a}", "label": '${oc.select:absent,"a b"}'}],
            {"value": "é1", "label": "a b"},
        ),
        (["value=é${number}", r"label='\${number}'"], {"value": "é1", "label": "${number}"}),
        (
            ["value={'a:b': 'c', \"\" : [{'it\\'s': 1}]}"],
            {"value": {"a:b": "c", "": [{"it's": 1}]}},
        ),
        (
            [{"nested": {"é": 3, "inner": {"x": 1}}}],
            {"nested": {"a": 1, "é": 3, "inner": {"x": 1}}},
        ),
        (
            [{"nested.é": 3, "+nested.à-b": 4}, "~nested.a"],
            {"nested": {"é": 3, "inner": {}, "à-b": 4}},
        ),
        ([{"+nested": {"b": 2}}], {"nested": DEFAULTS["nested"] | {"b": 2}}),
        (
            ["~nested", {"nested": {"b": 2}, "number": {"c": 3}}],
            {"nested": {"b": 2}, "number": {"c": 3}},
        ),
        (
            [{"nested": [1], "sizes": {"a": 1}, "empty": None}],
            {"nested": [1], "sizes": {"a": 1}, "empty": None},
        ),
        (
            [{"+a": 1, "++b": 2, "++number": 3}, "+c.d=4"],
            {"a": 1, "b": 2, "number": 3, "c": {"d": 4}},
        ),
        (
            ["~value", {"~nested": None, "~number": 1}, "~sizes=[1,2]"],
            dict.fromkeys(["value", "nested", "number", "sizes"], GONE),
        ),
        (["+a=1 +b=1 ++c=1", "a=2 b=2 +c=2", {"+b": 3}], {"a": 2, "b": 3, "c": 2}),
        (
            ["+a=1 +b=1 ~number ~sizes", "~a ~b +number=2 sizes=3", "+a=2 ~number"],
            {"a": 2, "number": GONE, "sizes": 3},
        ),
        ([{"model": Kind.large, "+extra": "noise"}], {"model": {"dim": 64}, "extra": {"std": 0.1}}),
        ([{"model": ("large", numpy.str_("7"))}], {"model": {"dim": 64, "depth": 7}}),
        (
            ["model=[large,'7']", {"+extra": ["noise"]}],
            {"model": {"dim": 64, "depth": 7}, "extra": {"std": 0.1}},
        ),
        ([{"model": "7", "+model@a.b": 7}], {"model": {"depth": 7}, "a": {"b": {"depth": 7}}}),
        (["+model@twin=small", {"model@twin": "large"}], {"twin": {"dim": 64}}),
        (["model=large", {"~model": None}], {"model": GONE}),
        (["~model=small +extra=noise", "~extra"], {"model": GONE}),
        ([{"model": None}], {"model": GONE}),
        (["~model=small", "model=large"], {"model": {"dim": 64}}),
        (
            ["~model +extra=tree", "model=large extra=noise"],
            {"model": {"dim": 64}, "extra": {"std": 0.1}},
        ),
        (
            ["~model +extra=tree ~extra", "+model=large +extra=noise"],
            {"model": {"dim": 64}, "extra": {"std": 0.1}},
        ),
        ([{"++model": "large", "++extra": "noise"}], {"model": {"dim": 64}, "extra": {"std": 0.1}}),
        (
            ["+extra=tree extra/leaf=elm model=large"],
            {"model": {"dim": 64}, "extra": {"leaf": {"kind": "elm"}}},
        ),
    ],
)
def test_each_form_of_override_works(composer, binds, changed):
    binds = [one.split() if isinstance(one, str) and "{" not in one else one for one in binds]
    assert arrive(composer, *binds) == {
        key: value for key, value in (DEFAULTS | changed).items() if value is not GONE
    }


def test_values_that_only_look_alike_make_different_xps(composer):
    values = [{1: 0}, {"1": 0}, {True: 0}, {"true": 0}, {}, [], None]
    bound = [{"value": value} for value in values] + [{"empty": {1: 0}}, {"empty": {"1": 0}}]
    assert len({wanted_for(composer, one).composed.digest for one in bound}) == len(bound)


@pytest.mark.parametrize(
    ("bound", "words"),
    [
        ({"value": "${"}, "launcher.literal"),
        ({"value": "${HOME}"}, "launcher.literal"),
        ({"value": "???"}, "launcher.literal"),
        ({"nested": {"è": 1}}, "no key 'nested.è'"),
        ({"slurm": {"é": 1}}, "names no setting"),
        ('value={"é": 1', "'value={\"é\": 1' can't be parsed"),
        (["~typo", "typo=1"], "no key 'typo'"),
        (["typo=1", "typo=2"], "no key 'typo'"),
        ({"+number": 2}, "already at 'number'"),
        ({"~number": 2}, "is 1 and not 2"),
        ({"++model": "lage"}, "Did you mean 'large'"),
    ],
)
def test_a_slip_is_still_an_error(composer, bound, words):
    with pytest.raises(UsageError) as caught:
        wanted_for(composer, bound)
    assert words in str(caught.value)
