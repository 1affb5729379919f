"""Signatures, against Dora itself."""

import enum
import os
import warnings

import hydra.errors
import pytest
from dora_oracle import oracle
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import Sandbox

import orchestrator
from orchestrator.config.builtin import builtin_root
from orchestrator.config.compose import Composer
from orchestrator.errors import UsageError
from orchestrator.project.discovery import find_project
from orchestrator.project.project import Project

# Hydra 1.3.0 has no class of its own for these warnings.
Hydra14MigrationWarning = getattr(hydra.errors, "Hydra14MigrationWarning", UserWarning)


TREE = {
    "config.yaml": """
        defaults:
          - _self_
          - model: small
          - optim/schedule: cosine
          - preset: none
        seed: 0
        lr: 0.1
        text: hello
        flag: false
        nothing: null
        sizes: [1, 2]
        linked: ["${seed}", 3]
        run: run-${seed}
        data: {root: "${oc.env:TEST_DATA_ROOT,/data}", workers: 2, split: {train: 0.9, valid: 0.1}}
        same_split: ${data.split}
        log: {level: INFO, every: 10}
        slurm: {gpus: 0, partition: null}
        dora: {dir: outputs, exclude: [data.workers, "log.*"]}
    """,
    "model/small.yaml": "defaults: [{head: linear}, _self_]\ndim: 8\nhidden: ${.dim}",
    "model/large.yaml": "defaults: [{head: linear}, _self_]\ndim: 64\nhidden: ${.dim}\nheads: 4",
    "model/head/linear.yaml": "bias: true",
    "model/head/mlp.yaml": "bias: false\nlayers: [4, 4]",
    "optim/schedule/cosine.yaml": "warmup: 10",
    "optim/schedule/step.yaml": "# @package optim.steps\ngamma: 0.5",
    "preset/none.yaml": "# @package _global_",
    "preset/fast.yaml": "# @package _global_\nlr: 0.5\nlog: {every: 1}\nslurm: {gpus: 2}",
    "extra/noise.yaml": "std: 0.1\nscaled: ${lr}",
    "extra/1.yaml": "std: 1",
}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("tree"))
    for name, text in TREE.items():
        sandbox.write(f"config/{name}", text)
    config = sandbox.root / "config/config.yaml"
    return Composer(Project(sandbox.root, config, sandbox.root / "grids")), oracle(config)


@pytest.fixture(scope="module")
def built_in():
    config = builtin_root() / "config/config.yaml"
    return Composer(Project(builtin_root(), config, builtin_root() / "grids")), oracle(config)


def signature(composer, overrides):
    return composer.compose(overrides).digest[:8]


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "seed=0",
        "seed=1",
        "model=tiny",
        "model=small model.layers=2 optim.lr=1e-3",
        "optim.betas=[0.8,0.9] optim.ema.use=false label=first",
        "+note=1 ++seed=2 device=cpu",
    ],
)
def test_the_built_in_config_signs_as_in_dora(built_in, overrides):
    composer, dora = built_in
    assert signature(composer, overrides.split()) == dora.get_xp(overrides.split()).sig


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "seed=3",
        "seed=3 seed=4",
        "lr=1",
        "lr=1.0",
        "flag=0",
        "nothing={a:1}",
        "model=small",
        "model=large model.dim=64",
        "model=large model.dim=3 model/head=mlp",
        "model=large model=small",
        "model/head=mlp model.head.layers=[1]",
        "optim/schedule=step optim.steps.gamma=0.1",
        "preset=fast",
        "preset=fast lr=0.1",
        "sizes=[]",
        "sizes.0=7",
        "sizes=[[1],{a:b}]",
        "text=${seed}",
        "text=${oc.env:TEST_TEXT}",
        "sizes=[${oc.env:TEST_TEXT}]",
        "data.root=/elsewhere",
        "data.split.train=0.5",
        "data={split:{valid:0.2},workers:8}",
        "+new=1",
        "+new.inner.key=1",
        "+new={b:1,a:${seed}}",
        "+new={a:${seed},b:1}",
        "++seed=5 ++other=5",
        "+log.file=x +slurm.qos=high",
        "+extra=noise lr=0.2",
        "+extra@second=noise",
        "+extra@second=noise extra@second='1'",
        "+new=1 new=2",
        "+extra=[noise,'1']",
        "optim/schedule=[cosine,step]",
    ],
)
def test_a_tree_of_groups_signs_as_in_dora(tree, overrides, monkeypatch):
    monkeypatch.setenv("TEST_TEXT", "from the environment")
    composer, dora = tree
    assert signature(composer, overrides.split()) == dora.get_xp(overrides.split()).sig


def bound_signatures(tree, values):
    composer, dora = tree
    launcher = orchestrator.Launcher(composer.groups)
    launcher(values)
    return signature(composer, launcher.declared[0].overrides), dora.get_xp(
        dora.value_to_argv(values)
    ).sig


# Only what Dora passes on unharmed: it corrupts accents, backslashes and infinities.
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**40), 2**40),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text("ab01 ,:=[]{}'\"#/.-", max_size=8),
)

KEYS = st.sampled_from(["a", "b_c", "7b", "x y", "p+q"])

VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v, max_size=2), max_leaves=5
)


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(
    st.fixed_dictionaries(
        {"+new": VALUES},
        optional={
            "model": st.sampled_from(["small", "large"]),
            "optim/schedule": st.sampled_from(["cosine", "step"]),
            "seed": st.integers(0, 2),
            "text": SCALARS,
            "nothing": VALUES,
            "data.workers": st.integers(0, 4),
        },
    )
)
def test_bound_values_sign_as_in_dora(tree, values):
    ours, theirs = bound_signatures(tree, values)
    assert ours == theirs


class Kind(enum.StrEnum):
    FIRST = "one"


@pytest.mark.parametrize(
    "values",
    [
        {"text": Kind.FIRST},
        {"+extra": "1"},
        {"sizes": (3, 4)},
        {"optim/schedule": ["cosine", "step"]},
        {
            "nothing": dict.fromkeys(
                ["a$b", "a\\b", "a  b", "007", "1.2.3", "_", "Infinity", 1, 0.5], 0
            )
        },
    ],
)
def test_less_common_bound_values_sign_as_in_dora(tree, values):
    ours, theirs = bound_signatures(tree, values)
    assert ours == theirs


@pytest.mark.parametrize(
    "override",
    ["slurm.gpus=8", "+slurm.qos=high", "+dora.git_save=true", "data.workers=9", "log.level=DEBUG"],
)
def test_excluded_keys_stay_out(tree, override):
    composer, _ = tree
    composed, without = composer.compose(["seed=1", override]), composer.compose(["seed=1"])
    assert composed.config != without.config
    assert (composed.digest, composed.frozen) == (without.digest, without.frozen)


@pytest.mark.parametrize("section", ["", "slurm: {gpus: 0}"])
@pytest.mark.parametrize("fast", [True, False])
def test_an_unlisted_slurm_setting_needs_no_plus_and_is_not_signed(tmp_path, section, fast):
    config = tmp_path / "config.yaml"
    config.write_text(f"seed: 0\n{section}")
    composer = Composer(Project(tmp_path, config, tmp_path / "grids"), fast=fast)
    composed, without = composer.compose(["slurm.xps_per_job=8"]), composer.compose([])
    again = composer.compose([*composed.overrides, "slurm.xps_per_job=2", "slurm.qos=low"])
    assert [xp.config["slurm"]["xps_per_job"] for xp in (composed, again)] == [8, 2]
    for xp in composed, again, composer.compose(again.overrides):
        assert (xp.digest, xp.frozen) == (without.digest, without.frozen)


def test_a_failed_composition_leaves_later_signatures_right(tree):
    composer, dora = tree
    with pytest.raises(UsageError):
        composer.compose(["data.split.train=${missing}"])
    assert signature(composer, ["lr=2"]) == dora.get_xp(["lr=2"]).sig


def test_a_nan_default_signs_as_in_dora_and_stays_out_of_the_name(plain):
    config = plain.write("config/config.yaml", "x: 0\nlimit: .nan\n")
    composed = Composer(find_project()).compose(["x=1"])
    assert composed.digest[:8] == oracle(config).get_xp(["x=1"]).sig
    assert composed.delta == [["x", 1]]


def test_the_time_never_enters_a_signature(plain):
    plain.write("config/config.yaml", "x: 0\nstamp: ${now:%H%M%S%f}\nlog: ${stamp}.log\n")
    composer = Composer(find_project())
    assert [composer.compose(["x=1"]).delta for _ in range(2)] == [[["x", 1]]] * 2
    assert signature(composer, ["x=1"]) == signature(Composer(find_project()), ["x=1"])
    assert len({signature(Composer(find_project()), ["x=${now:%f}"]) for _ in range(2)}) == 1


def test_colliding_signatures_get_separate_folders(builtin):
    def folders(*seeds):
        def explorer(launcher):
            for seed in seeds:
                launcher(seed=seed)

        outcome = orchestrator.run_grid(explorer, "seeds", dry_run=True, init=True, silent=True)
        assert [status.overrides for status in outcome] == [[f"seed={seed}"] for seed in seeds]
        return [status.sig for status in outcome]

    first, second = folders(74759, 77789)
    assert first == "3eb933f3" and second.startswith(first) and second != first
    assert folders(77789, 74759) == [second, first]
    assert orchestrator.info(first).overrides == ["seed=74759"]
    assert orchestrator.info(overrides=["seed=77789"]).sig == second
    orchestrator.info(first).xp.clear()
    assert folders(77789) == [second]


SECRET = "hunter2-s3cret"


def test_a_secret_reaches_no_file_name_or_output(plain, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", SECRET)
    plain.write(
        "config/config.yaml",
        """
        x: 0
        token: ${oc.env:TEST_TOKEN}
        url: https://${token}@example.invalid/${x}
        other: null
        slurm: {gpus: 0, setup: ["export KEY=${token}"]}
        """,
    )
    plain.write(
        "plain.py",
        "import os\n\ndef main(cfg):\n"
        "    assert cfg.other == cfg.token == os.environ['TEST_TOKEN']\n",
    )
    plain.grid("g", 'launcher(x=1, other="${oc.env:TEST_TOKEN}")')
    done = plain.orch("grid", "g")
    [status] = plain.statuses()
    assert status.state == "completed" and "other=${oc.env:TEST_TOKEN}" in status.name
    assert SECRET not in done.stdout + done.stderr + str(status.record())
    files = [path for path in plain.root.rglob("*") if path.is_file()]
    assert status.folder / "config.yaml" in files
    assert [
        path for path in files if SECRET.encode() in os.fsencode(path) + path.read_bytes()
    ] == []
    monkeypatch.setenv("TEST_TOKEN", "another")
    assert orchestrator.info(overrides=status.overrides).sig != status.sig


def test_the_built_in_project_raises_no_migration_warning(builtin):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert len(orchestrator.run_grid("my_grid", dry_run=True, silent=True)) == 4
    assert [
        w for w in caught if w.category is Hydra14MigrationWarning or "hydra" in w.filename
    ] == []
