"""`--config`: a file gives the XP that the same overrides give when they are typed."""

import shlex

import pytest
from in_process import orch

import orchestrator
from orchestrator.errors import UsageError
from orchestrator.grid.config_text import config_text
from orchestrator.grid.recipes import resolve_arguments
from orchestrator.project.discovery import find_project
from orchestrator.validation.api import validate


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """One project for all tests, so that Hydra composes its defaults once."""
    root = tmp_path_factory.mktemp("lab")
    orchestrator.init_project(root)
    with open(root / "config/config.yaml", "a") as file:
        file.write("weights: {}\nlang: en\nlayers: {1: a, b.c: d}\nrate: ${optim.lr}\n")
    return find_project(root)


def composed(project, line="", text=None):
    if text is not None:
        with open("my.yaml", "wb") as file:
            file.write(text.encode() if isinstance(text, str) else text)
    return project.composer().compose(
        resolve_arguments(shlex.split(line), text and "my.yaml", project)
    )


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        ("optim: {lr: 1e-3}", "optim.lr=1e-3"),
        (
            "optim.lr: 0.001\nseed: 0 # The default.\noptim:\n  ema.use: no",
            "--optim.lr 1e-3 --optim.ema.use=false",
        ),
        (
            "\ufeff---\r\n\r\nlabel: café, très \\ 'bon'\r\n",
            """'label="café, très \\ '"'bon'"'"'""",
        ),
        ("# Nothing yet.\noptim:\n  # lr: 1\n", ""),
        (
            "optim.betas: [0.8, 9e-1]\noptim.max_norm:\n",
            "optim.betas=[0.8,0.9] optim.max_norm=null",
        ),
        ("optim.betas.0: 0.5", "optim.betas.0=0.5"),
        ("continue_from: 01234567", "continue_from=01234567"),
        ("resume_from: 1234e567", "resume_from=1234e567"),
        ("lang: no\nlabel: 12:30", "lang=no label=12:30"),
        ("label: '3'\n+day: 2024-01-31\n+top: .inf", "label=\\'3\\' +day=2024-01-31 +top=inf"),
        ("label: !!str 3", "label=\\'3\\'"),
        ("label: ${oc.env:RECIPE_SECRET}", "label=${oc.env:RECIPE_SECRET}"),
        ("weights: {b: 2, a.txt: 1}", "'weights={a.txt: 1, b: 2}'"),
        ("weights.b: 2", "+weights.b=2"),
        ("layers: {1: x, b.c: y}", "'layers={1: x, b.c: y}'"),
        ("+new: {z: 1, a: [{y: 1, x: 2}]}", "'+new={a: [{x: 2, y: 1}], z: 1}'"),
        ("+new.z: 1\n+new.a: 2\noptim: {+eps: 1e-8}", "+new.a=2 +new.z=1 +optim.eps=1e-8"),
        ("+seed: 2\n~lang:", "seed=2 ~lang"),
        ("dataset: {valid: &v {batch_size: 2}, evaluate: {<<: *v}}", "dataset.{valid,evaluate}"),
        ("defaults: [_self_, solver: my_solver, model: tiny]", ""),
        ("defaults: [sft]\nmodel: {lora: {rank: 4}}", "solver=sft model.lora.rank=4"),
        ("defaults: [override /solver: dpo, model: hf]", "solver=dpo"),
        ("solver: lm\nmodel: small\nmodel.layers: 1", "solver=lm model=small model.layers=1"),
    ],
)
def test_a_file_is_the_same_xp_as_its_overrides_and_as_what_cat_prints(
    lab, monkeypatch, text, typed
):
    monkeypatch.setenv("RECIPE_SECRET", "hunter2")
    typed = typed.replace(
        "dataset.{valid,evaluate}", "dataset.valid.batch_size=2 dataset.evaluate.batch_size=2"
    )
    from_file, expected = composed(lab, "", text), composed(lab, typed)
    assert (from_file.digest, from_file.config) == (expected.digest, expected.config)
    printed = config_text(config="my.yaml", project=lab)
    again = composed(lab, "", printed)
    assert (again.digest, again.config) == (expected.digest, expected.config)
    assert "hunter2" not in f"{printed}{from_file.overrides}" and "my.yaml" not in str(
        from_file.overrides
    )


def test_the_command_line_wins(lab):
    text = "defaults: [dpo]\nseed: 1\n+extra: 1\noptim.lr: 0.005"
    expected = composed(lab, "solver=sft seed=2 +extra=3 optim.lr=0.005").digest
    assert composed(lab, "sft --seed 2 extra=3", text).digest == expected
    assert composed(lab, "solver=sft seed=2 +extra=3", text).digest == expected
    assert composed(lab, "model=base", "defaults: [lm, model: small]").config["model"]["dim"] == 768


def test_a_flag_wins_and_a_default_leaves_the_sites_choice_alone(plain):
    plain.write("config/config.yaml", "x: 0\nslurm: {gpus: 0, time: null}\n")
    plain.write("my.yaml", "x: 1\nslurm: {gpus: 8, time: null}")
    [status] = orchestrator.launch(config="my.yaml", slurm={"gpus": 0}, dry_run=True)
    assert status.overrides == ["x=1"]


def test_all_bad_keys_are_reported_with_their_lines(lab):
    text = "sed: 1\noptim:\n  lrr: 1\n  lr: 2\nlr: 3\noptim.lr: 4\n"
    text += "slurm: {gpu_type: a}\nlabel: !env X\nseed: 1\nseed: 2"
    with pytest.raises(UsageError) as raised:
        composed(lab, "", text)
    assert sorted(
        problem.removeprefix("my.yaml, line ")[:62] for problem in raised.value.problems
    ) == [
        "10: seed is already set on line 9. Keep one, or merge the two.",
        "1: the config has no key 'sed'. Did you mean 'seed'? A new key",
        "3: the config has no key 'optim.lrr'. Did you mean 'optim.lr'?",
        "5: the config has no key 'lr'. Did you mean 'optim.lr'? A new ",
        "6: optim.lr is already set on line 4. Keep one, or merge the t",
        "8: the tag !env isn't read. Write a plain value, or quote it.",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- seed: 1", "is a list"),
        ("seed=1", "key: value"),
        ("optim:\n\tlr: 1", "line 2: it is indented with a tab"),
        ("```yaml\nseed: 1\n```", "Markdown"),
        ("seed: 1\nlabel: a\xa0# Why.", "line 2: it has a no-break space"),
        ("seed:\xa01\nlabel: a", "line 1: it has a no-break space"),
        ("\n", "is empty"),
        ("seed: 1\n---\nseed: 2", "line 3: a second document"),
        ("seed: *nowhere", "line 1"),
        ("label: é".encode("latin-1"), "UTF-8"),
        ("seed: " + "9" * 5000, "line 1"),
        ("seed: " + "[" * 100 + "]" * 100, "levels deep"),
        ("defaults: [stf]", "line 1: There is no recipe 'stf'. Did you mean 'sft'?"),
        ("defaults:\n- lm\n- model: smal", "line 3: The config group 'model' has no option 'smal'"),
        ("defaults: [modle: small]", "Did you mean 'model'"),
        ("defaults: [base.yaml]", "GROUP: OPTION"),
        ("defaults: [lm]\nmodel: small", "Choose its option in `defaults`"),
        ("dora: {dir: there}", "ORCH_DIR"),
    ],
    ids=range(18),
)
def test_a_bad_file(lab, text, words):
    with pytest.raises(UsageError) as raised:
        composed(lab, "", text)
    assert words in str(raised.value)


def test_a_mistyped_option_hides_no_other_error(lab):
    with open("my.yaml", "w") as file:
        file.write("defaults: [lm]\nmodel.whatever: 1\nsed: 1")
    problems = validate(["my.yaml", "model=hff"], imports=False, project=lab).problems
    assert [words for words in ("'sed'", "'hff'", "whatever") if words in str(problems)] == [
        "'sed'",
        "'hff'",
    ]


def test_a_grid_takes_recipes_and_configs(builtin):
    builtin.write("my.yaml", "defaults: [model: small]\noptim: {lr: 0.005, epochs: 2}")
    body = """
        early = launcher.bind({"optim.lr": 1, "solver": "sft"})
        early.recipe("lm", config="my.yaml")(seed=1)
        launcher.recipe_(config="lm/tiny")
        launcher()
    """
    builtin.grid("g", body)
    statuses = orchestrator.run_grid(builtin.root / "grids/g.py", dry_run=True, silent=True)
    typed = [
        orchestrator.launch(one, dry_run=True)[0]
        for one in (["model=small", "optim.epochs=2", "seed=1"], [])
    ]
    assert [status.sig for status in statuses] == [status.sig for status in typed]
    builtin.write("my.yaml", "seed: 1\nsed: 1")
    assert (
        "my.yaml, line 2: the config has no key"
        in orch("grid", "grids/g.py", "--dry-run", status=2).stderr
    )
