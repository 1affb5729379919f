"""What a grid binds is what the user's code gets: values, and each form of override."""

import enum
import math
import pickle
from pathlib import Path

import numpy
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from in_process import orch
from omegaconf import OmegaConf
from support import Sandbox

import orchestrator
from orchestrator import Launcher
from orchestrator.backends.foreground import Foreground
from orchestrator.config.compose import Composer
from orchestrator.config.overrides import to_overrides
from orchestrator.config.simplification import simplify
from orchestrator.errors import UsageError
from orchestrator.experiment.config import from_yaml
from orchestrator.experiment.xp import XP
from orchestrator.project.discovery import find_project
from orchestrator.scheduling.claims import claim, create_xp
from orchestrator.scheduling.expand import expand
from orchestrator.worker.context import Run
from orchestrator.worker.loading import runtime_config

FILES = {
    "pyproject.toml": '[tool.orch]\nmain = "echo:main"\n',
    "echo.py": """
        import pickle
        from omegaconf import OmegaConf
        from orchestrator.worker.context import current_run

        def main(cfg):
            (current_run().xp.folder / "got.pkl").write_bytes(pickle.dumps(OmegaConf.to_container(cfg, resolve=True)))
    """,
    "config/config.yaml": """
        defaults: [_self_, {model: small}]
        value: null
        label: null
        number: 1
        sizes: [1, 2]
        empty: {}
        nested: {a: 1, é: 2, inner: {}}
        slurm: {gpus: 0}
    """,
    "config/model/small.yaml": "dim: 8",
    "config/model/large.yaml": "dim: 64",
    "config/model/7.yaml": "depth: 7",
    "config/extra/noise.yaml": "std: 0.1",
    "config/extra/tree.yaml": "defaults: [{leaf: oak}]",
    "config/extra/leaf/oak.yaml": "kind: oak",
    "config/extra/leaf/elm.yaml": "kind: elm",
}
DEFAULTS = {"value": None, "label": None, "number": 1, "sizes": [1, 2], "empty": {}}
DEFAULTS |= {"nested": {"a": 1, "é": 2, "inner": {}}, "slurm": {"gpus": 0}, "model": {"dim": 8}}
GONE = object()


def make_project(root):
    sandbox = Sandbox(root)
    for name, text in FILES.items():
        sandbox.write(name, text)
    return sandbox


@pytest.fixture(scope="module")
def composer(tmp_path_factory):
    root = make_project(tmp_path_factory.mktemp("values")).root
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORCH_DIR", str(root / "outputs"))
        patch.delenv("ORCH_CLUSTER", raising=False)
        composer = Composer(find_project(root))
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
    """The config that the user's code gets from the stored attempt. Its overrides must give the same XP, undrifted."""
    project, wanted = composer.location, wanted_for(composer, *binds)
    create_xp(project, wanted)
    assert claim(project, wanted, None, Foreground(), "token")
    xp = XP(wanted.xp.folder)
    try:
        again = composer.compose(xp.overrides()) if recompose else wanted.composed
        assert (again.digest, again.drift_of(xp)) == (xp.identity.digest, {})
        assert repr(OmegaConf.to_container(OmegaConf.load(xp.folder / "config.yaml"))) == repr(
            again.frozen
        )
        cfg = runtime_config(from_yaml(xp.latest().spec.config), Run(xp, project.root, {}))
        return OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    finally:
        xp.clear()


WORDS = [
    "",
    " ",
    "1",
    "007",
    "1e3",
    "1_0",
    "0x1f",
    "12:30",
    "2020-01-02",
    "no",
    "null",
    "~",
    "True",
    "inf",
    ".nan",
]
WORDS += [
    "<<",
    "=",
    "a:b",
    "a.b",
    "- a",
    "#",
    "café",
    "C:\\dir\\",
    'a\\"b',
    "it's",
    "a,b=c",
    "\\$",
    "$\\{",
]
WORDS += [
    "two\nlines\n",
    "\r\n",
    "a\x85b",
    " \u2028 a\u2029",
    "\ufeff",
    "\x00\x1b",
    "😀",
    '{"a": 1}',
    "range(1,3)",
]
SPECIAL = [
    "???",
    "\\???",
    "${",
    "${number}",
    "\\${number}",
    "\\\\${a}\\",
    "${now:%f}",
    '${oc.env:NOT_SET,"a b"}',
]
HARD = [
    *WORDS,
    math.inf,
    -math.inf,
    math.nan,
    -0.0,
    1e-7,
    1e22,
    5e-324,
    -(10**40),
    None,
    True,
    [],
    {},
    [[], {}],
]
HARD += [dict.fromkeys([*WORDS, *SPECIAL, 1, -2.5, False], 0)]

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
    "value",
    [
        {1, 2},
        b"bytes",
        object(),
        1j,
        {None: 1},
        {(1, 2): 1},
        numpy.datetime64(1, "ns"),
        pytest.param(10**5000, id="huge"),
    ],
)
def test_a_value_that_a_config_cannot_hold_is_refused(value):
    with pytest.raises(UsageError, match="lr"):
        Launcher()(lr=value)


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


HOSTILE = 'it\'s "q" # 100%j $(touch made) `touch made` ${HOME} ;é'


def test_a_real_job_gets_what_was_bound(anywhere, tmp_path, monkeypatch):
    project = make_project(tmp_path / HOSTILE)
    monkeypatch.chdir(project.root)
    label = f"{HOSTILE}\n#SBATCH --hold\ntouch made\n\\"

    def explorer(launcher):
        launcher.slurm_(comment=label).bind_(
            "+a=1", "~sizes", "+model@twin=small", {"~number": 1, "++b": Path("é")}
        )
        launcher.bind_(
            {"a": numpy.float32(0.5), "+extra": ["noise"], "model@twin": "large", "~model": None}
        )
        launcher(value=HARD, label=launcher.literal(label), empty=launcher.literal({"1": SPECIAL}))

    try:
        if anywhere == "slurm":
            [script] = orchestrator.run_grid(explorer, "g", dry_run=True, silent=True).requests
            assert not [
                line for line in script.splitlines() if line.startswith(("#SBATCH --hold", "touch"))
            ]
        [status] = orchestrator.run_grid(explorer, "g", silent=True)
        assert status.state == "completed"
        expected = {
            "value": HARD,
            "label": label,
            "empty": {"1": SPECIAL},
            "a": 0.5,
            "b": "é",
            "slurm": {"gpus": 0},
        }
        expected |= {"nested": DEFAULTS["nested"], "twin": {"dim": 64}, "extra": {"std": 0.1}}
        got = pickle.loads((status.folder / "got.pkl").read_bytes())
        assert repr(sorted(got.items())) == repr(sorted(expected.items()))
        [again] = orchestrator.run_grid(explorer, "g", silent=True)
        assert (again.sig, again.drift, len(again.attempts)) == (status.sig, {}, 1)
        assert f"XP {status.sig} has already finished" in orch("run", "-f", status.sig).stderr
        assert list(tmp_path.rglob("made")) == []
    finally:
        project.close()
