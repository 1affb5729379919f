"""`orch eval`, `predict` and `export`."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from in_process import files_under, orch
from made_up import Shelf, losses
from safetensors.torch import load_file
from support import ORCH, live_jobs, wait_for
from trained import ECHO, lines, open_copy, refusal, trained_project

import orchestrator
from orchestrator import OrchError, get_solver_from_xp
from orchestrator.dashboard.pages import Pages
from orchestrator.dashboard.parameters import Parameters
from orchestrator.errors import UsageError
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.checkpoints import list_checkpoints
from orchestrator.modes.api import evaluate, export, predict
from orchestrator.project.discovery import find_project
from orchestrator.scheduling.expand import Declared, expand
from orchestrator.scheduling.parents import hold_for_parent
from orchestrator.trackers.source import RunSource


@pytest.fixture
def work(tmp_path_factory, tmp_path, monkeypatch):
    yield from open_copy(tmp_path_factory, tmp_path, monkeypatch)


@pytest.fixture
def xp(work):
    return work.statuses()[0]


def points(path, size):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(
        "".join(json.dumps([[n / 4, 1.0, -1.0, 0.5], n / 2]) + "\n" for n in range(size))
    )
    return path


def loss_on(xp, size):
    x = torch.tensor([[n / 4, 1.0, -1.0, 0.5] for n in range(size)])
    return ((get_solver_from_xp(xp).model(x) - torch.arange(size) / 2) ** 2).mean().item()


def overview(xp):
    return Pages(find_project()).overview(Parameters({"sig": xp.sig}))


def training_files(xp):
    return {
        path: it
        for path, it in files_under(xp.folder).items()
        if "eval" not in str(path.relative_to(xp.folder))
    }


def test_eval_uses_the_weights_that_were_asked_for_and_leaves_the_training_alone(work, xp):
    work.write("config/model/tiny.yaml", "width: 3")  # Drift, which would not even fit the weights.
    before = training_files(xp)
    best, ema, last = (evaluate(xp.sig[:4], weights=weights) for weights in ("best", "ema", "last"))
    assert best.metrics["loss"] == xp.history[1]["valid"]["loss"]
    assert ema.metrics["loss"] == pytest.approx(xp.history[2]["valid"]["loss"] - 9, abs=1e-6)
    assert last.metrics["loss"] == get_solver_from_xp(xp, load_best=False).valid()["loss"]
    assert [(result.name, result.step, result.best_epoch) for result in (best, last)] == [
        ("default", 18, 2),
        ("last", 18, None),
    ]
    assert training_files(xp) == before
    after = orchestrator.info(xp.sig)
    assert (after.state, after.kind, after.overrides) == ("completed", "train", xp.overrides)
    assert after.xp.last_run() == (
        True,
        (xp.overrides, xp.attempt.spec.config, xp.attempt.spec.choices, {}),
    )
    assert "best weights (of epoch 2) as of step 18" in orch("info", xp.sig).stdout
    assert "last weights of step 18" in orch("logs", xp.sig, "--stage", "eval").stdout


def test_missing_weights_are_an_error(work):
    plain = orchestrator.run(["optim.epochs=1", "optim.ema.use=false", "data.valid=0"])
    assert (
        "no best weights" in (said := refusal("export", plain.sig, "out", "--weights", "best"))
        and "Use --weights last." in said
    )
    assert "no EMA weights" in refusal("predict", plain.sig, "--weights", "ema", "--input", "1")
    assert "Did you mean 'last'" in refusal("eval", plain.sig, "--weights", "lats")
    assert "no 'test' or 'valid' dataset" in refusal("eval", plain.sig, "--weights", "last")
    assert not Path("out").exists()
    assert "so this is with --weights last" in orch("export", plain.sig, "out").stderr
    assert json.loads(Path("out/export.json").read_text())["weights"] == "last"


def test_results_on_other_data_are_kept_apart_and_listed(work, xp, monkeypatch):
    other = orchestrator.run(["solver._target_=user.User", "optim.epochs=1"])
    (work.root / "data").mkdir()
    monkeypatch.chdir(work.root / "data")
    result = json.loads(
        orch("eval", xp.sig, "--data", points("tést ${x}.jsonl", 5), "--json").stdout
    )
    assert (result["name"], result["data"]) == ("tést_x", [str(work.root / "data/tést ${x}.jsonl")])
    assert result["metrics"]["loss"] == pytest.approx(loss_on(xp, 5), rel=1e-5)
    orch("eval", xp.sig, "--data", points("a/test.jsonl", 3), "--dataset.batch_size", 2)
    assert "--name test" in refusal("eval", xp.sig, "--data", points("b/test.jsonl", 4))
    assert "--name test" in refusal(
        "eval", xp.sig, "--data", "a/test.jsonl", "dataset.num_samples=1"
    )
    orch(
        "eval",
        xp.sig,
        "--data",
        "a/test.jsonl",
        "a/test.jsonl",
        "dataset.batch_size=4",
        "--name",
        "twice",
    )

    header, *rows = (line.split() for line in orch("ls").stdout.splitlines())
    assert {"eval.test.loss", "eval.twice.loss", "eval.tést_x.loss"} < set(header) and len(
        rows
    ) == 2
    for best in (False, True):
        found = orchestrator.ls(
            where="eval.test.loss>0 and eval.test.step==18", columns="eval.twice.loss", best=best
        )
        assert [(row["sig"], row["eval.twice.loss"]) for row in found.rows] == [
            (xp.sig, pytest.approx(loss_on(xp, 3)))
        ]
    assert orchestrator.ls(sort="-eval.test.loss").sigs == [xp.sig, other.sig]
    assert "Did you mean 'eval.test.loss'" in refusal("ls", "--sort", "eval.tset.loss")
    recorded = json.loads(orch("info", xp.sig, "--json").stdout)["evaluations"]["test"]
    assert (recorded["weights"], recorded["step"]) == ("best", 18)
    assert recorded["data"] == [os.path.abspath("a/test.jsonl")]

    theirs = evaluate(other, "b/test.jsonl").metrics["loss"]
    compared = json.loads(orch("diff", xp.sig, other.sig, "--json").stdout)
    assert [compared["metrics"]["eval.test.loss"][side] for side in "ab"] == [
        recorded["metrics"]["loss"],
        theirs,
    ]
    assert "eval.test has other data" in orch("diff", xp.sig, other.sig).stdout
    assert dict(overview(other)["metrics"])["eval.test.loss"] == theirs


def test_a_result_from_before_the_training_went_on_is_noted(work, xp):
    older = list_checkpoints(xp.folder)[1]
    evaluate(older), evaluate(xp)
    assert orchestrator.ls().notes == []
    evaluate(older, name="early")
    assert f"since eval.early of {xp.sig} (step 12)" in orchestrator.ls(mean_over="seed").notes[0]
    assert orchestrator.ls(columns="valid.loss").notes == []
    evaluate(orchestrator.ls().rows[0], None, name="early")
    assert orchestrator.ls().notes == []


def test_data_that_the_solver_ignores_is_never_reported(work, xp):
    points("test.jsonl", 3)
    for name in ("probe.Probe", "user.Deaf", "user.Stubborn"):
        assert "--data sets datasource" in refusal(
            "eval", xp.sig, f"solver._target_={name}", "--data", "test.jsonl"
        )
    assert not (xp.folder / "evaluations").exists()
    assert evaluate(xp, "test.jsonl", overrides="solver._target_=user.ByItself").metrics == {
        "rows": 3
    }
    as_valid = evaluate(xp, points("five.jsonl", 5), overrides="solver._target_=user.OnlyValid")
    assert as_valid.metrics["loss"] == pytest.approx(loss_on(xp, 5), rel=1e-5)


def test_eval_on_two_ranks_under_fsdp(work, xp):
    result = evaluate(xp, points("test.jsonl", 9), distributed=True, overrides="fsdp.use=true")
    assert result.metrics["loss"] == pytest.approx(loss_on(xp, 9), rel=1e-5)
    assert orchestrator.info(xp.sig)["attempts"][-1]["ranks"] == 2


def test_a_checkpoint_works_in_its_xp_and_anywhere_else(work, xp, tmp_path):
    older = list_checkpoints(xp.folder)[1]
    inside = evaluate(older.relative_to(work.root), weights="ema")
    assert (inside.sig, inside.name, inside.step) == (xp.sig, "ema_step12", 12)
    copy = shutil.copytree(older, tmp_path / "kept")
    expected = predict(xp, "1,2,3,4").predictions
    shutil.rmtree(work.root / "outputs")

    assert predict(copy, "1,2,3,4").predictions == expected
    assert export(str(copy), "out").sig is None and not (work.root / "outputs").exists()
    outside = evaluate(copy, weights="ema")
    assert outside.metrics == inside.metrics == evaluate(outside.sig, weights="ema").metrics
    [row] = orchestrator.ls().rows
    assert (row["name"], row["eval.ema.loss"]) == (f"checkpoint={copy}", inside.metrics["loss"])
    assert "ema: loss=" in orch("info", outside.sig).stdout
    assert f"stands for the checkpoint {copy}" in refusal("run", f"continue_from={outside.sig}")
    for name in "abc":  # Whichever hash is the greatest.
        refusal("eval", copy, "--name", name, "data.valid=0")
        assert orchestrator.info(outside.sig).state == "failed"
        assert orchestrator.info(evaluate(copy, name=name).sig).state == "completed"
    stand_in = orchestrator.info(outside.sig)
    assert RunSource(stand_in.xp).info(stand_in, None) is None  # No empty run in a tracker.

    (copy / "state.pkl").write_bytes(b"cut")
    assert "state.pkl has 3 bytes" in refusal("export", copy, "again", status=1)
    assert "not a checkpoint" in refusal("export", "config", "again")


def test_a_mode_works_while_the_xp_is_held_by_its_training(work, xp):
    (xp.attempt.folder / "ending.json").unlink()  # Its `orch run` was this very process.
    assert orchestrator.info(xp.sig).state == "running"
    assert evaluate(xp).state == "completed"
    assert orchestrator.info(xp.sig).state == "running" and not xp.attempt.is_superseded()
    xp.attempt.end(xp.exit_record)


def test_the_dashboard_tells_a_failed_training_from_its_modes(work, xp):
    (xp.attempt.folder / "ending.json").unlink()
    xp.attempt.end(ExitRecord("failed", "exception", message="its own\nand more", rank=3))
    refusal("eval", xp.sig, "data.valid=0")
    assert overview(xp)["failure"].items() >= {"why": "its own", "rank": 3}.items()


def test_own_stages_keep_their_names(work, xp):
    evaluate(xp)
    for stage in ("predict", "export", "eval"):
        status = orchestrator.run([*xp.overrides, f"execute_only={stage}", "execute_inplace=true"])
        assert (status.state, status.attempt.number, status.metrics[stage]["own"]) == (
            "completed",
            1,
            1,
        )


def test_a_project_with_its_own_main(work, tmp_path, monkeypatch):
    work.write(
        "modes_main.py",
        "from probe import Probe\n\ndef main(cfg):\n    cfg.seed or Probe(cfg).run()",
    )
    work.write("pyproject.toml", '[tool.orch]\nmain = "modes_main:main"')
    status = orchestrator.run(["~solver", "optim.epochs=1"])
    assert evaluate(status).metrics["loss"] == status.metrics["valid"]["loss"]
    without = orchestrator.run(["seed=1"])
    for command in (["eval"], ["predict", "--input", "x"], ["export", "out"]):
        assert "no checkpoint of an orchestrator.Solver" in refusal(
            command[0], without.sig, *command[1:]
        )


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("eval SIG optim.lrr=1", "Did you mean 'optim.lr'"),
        ("eval SIG model=big", "fixed by its weights"),
        ("eval SIG dataset.batch_size=0", "dataset.batch_size"),
        ("eval SIG execute_only=valid", "no meaning"),
        ("eval SIG datasource.evaluate=x", "with --data"),
        ("eval SIG --data usr.py", "Did you mean 'user.py'"),
        ("eval SIG --name ../x", "letters, digits"),
        ("eval SIG --weigths last", "Did you mean '--weights'"),
        ("eval SIG -d --gpus 2", "one of the two"),
        ("eval SIG --nproc-per-node 3", "doesn't divide"),
        ("eval SIG --backend slrm", "Did you mean 'slurm'"),
        ("eval no/such", "doesn't exist"),
        ("predict SIG --input promts.jsonl", "add --text"),
        ("predict SIG --input confg", "Did you mean 'config'"),
        ("predict SIG --input user.py hello", "either paths or texts"),
        ("predict SIG --input a - ", "Give it alone"),
        ("predict SIG --input a --batch-size 0", "1 or more"),
        ("predict SIG --input a --output user.py", "add --force"),
        ("predict SIG --input user.py --output user.py --force", "both an input and the output"),
        ("predict SIG --input a --output user.py/x", "not a writable folder"),
        ("predict SIG --input a --gpus 2", "one process"),
        ("predict SIG --input a --no-tail", "--output FILE"),
        ("export SIG", "orch share"),
        ("export SIG 0123abcd 4567abcd", "orch share"),
        ("export SIG config --force", "not even --force"),
        ("export SIG . --force", "current one"),
        ("export SIG model.safetensors", "is a folder"),
        ("export SIG out.pt --format pt2", "end it in .pt2"),
        ("export SIG out.pt2 --format safetensors", "is a folder"),
        ("predict SIG --input --batch-size 4", "--input has no value"),
        ("export SIG out --format onnx", "safetensors or pt2"),
        ("export SIG seed=1", "output's path"),
    ],
)
def test_a_mistake_changes_nothing(tmp_path_factory, monkeypatch, command, words):
    project = trained_project(tmp_path_factory.getbasetemp())
    # All cases share its composer, which is slow to start.
    monkeypatch.setattr("orchestrator.config.stored.Composer", lambda _: project.composer())
    monkeypatch.setattr("orchestrator.project.discovery.discover", lambda where: project)
    root = project.root
    monkeypatch.chdir(root)
    [sig], before = os.listdir("outputs/xps"), files_under(root)
    assert words in refusal(*command.replace("SIG", sig).split())
    assert files_under(root) == before


def test_numbers_need_no_code_and_anything_else_says_what_to_write(work, xp):
    expected = get_solver_from_xp(xp).model(torch.tensor([[1, 2, 3, 4], [-1, 0.5, 0, 2]])).tolist()
    Path("a.csv").write_bytes(b"\xef\xbb\xbfa,b,c,d\r\n1,2,3,4\r\n\r\n-1,0.5,0,2\r\n")
    work.write("b.jsonl", '{"a": 1, "b": 2, "c": 3, "d": 4}\n{"d": 2, "c": 0, "b": 0.5, "a": -1}\n')
    before = files_under(work.root / "outputs")
    for inputs in (["1,2,3,4", "-1 0.5 0 2"], ["a.csv"], ["b.jsonl", "--batch-size", 1]):
        done = orch("predict", xp.sig, "--input", *inputs)
        assert [line["output"] for line in lines(done)] == pytest.approx(expected, abs=1e-6)
    assert "best weights (of epoch 2) as of step 18" in done.stderr
    assert predict(xp, torch.tensor([[1, 2, 3, 4]])).predictions[0]["output"] == pytest.approx(
        expected[0], abs=1e-6
    )
    for wrong in ("hello there", "1,2"):
        assert "predict_batch(self, inputs)" in refusal("predict", xp.sig, "--input", wrong)
    assert files_under(work.root / "outputs") == before


def test_inputs_come_out_in_order_as_they_were_given(work, xp, monkeypatch):
    texts = ["- a list", "2+2=", "é\u2028\x1b[2J\x9b", "", "See notes.md for more", "nan"]
    done = orch("predict", xp.sig, "--input", *texts, ECHO, "--batch-size", 4)
    assert [line["input"] for line in lines(done)] == texts
    assert [line["output"] for line in lines(done)] == [["str", 4]] * 4 + [["str", 2], None]
    assert "é" in done.stdout and not set("\u2028\x1b\x9b") & set(done.stdout)
    literal = orch("predict", xp.sig, ECHO, "--text", "-i", "user.py", "a=b")
    assert [line["input"] for line in lines(literal)] == ["user.py", "a=b"]

    for name, content in {
        "a.png": "x",
        "b/c.txt": "one\r\n\r\ntwo",
        "d.jsonl": '{"k": 1}',
        ".hidden": "x",
    }.items():
        work.write(f"in/{name}", content)
    found = [
        (line["input"], line["output"][0])
        for line in lines(orch("predict", xp.sig, ECHO, "--input", "in"))
    ]
    assert found == [
        (str(work.root / "in/a.png"), "PosixPath"),
        ("one", "str"),
        ("two", "str"),
        ({"k": 1}, "dict"),
    ]
    for typed, inputs in (
        (b"\xef\xbb\xbfa\r\n\n[b]\n", ["a", "[b]"]),
        (b'{"k": 1}\n[2]', [{"k": 1}, [2]]),
    ):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        assert [
            line["input"] for line in lines(orch("predict", xp.sig, ECHO, "--input", "-"))
        ] == inputs
    assert "nothing to predict" in refusal("predict", xp.sig, "--input", "-")
    work.write("in/d.jsonl", '{"k": 1}\n{"k": ')
    assert "d.jsonl, line 2" in refusal("predict", xp.sig, ECHO, "--input", "in")


def test_predictions_stream_and_nothing_else_reaches_stdout(work, xp):
    command = [*ORCH, "predict", xp.sig, ECHO, "--input", "-", "--batch-size", "1"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        print("libc", file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline()) == {"input": "libc", "output": ["str", 1]}
        rest, messages = process.communicate("last\n")
    assert (process.returncode, json.loads(rest)["input"]) == (0, "last")
    assert "from C" in messages and "from Python" in messages


def test_an_output_file_appears_whole_or_not_at_all(work, xp):
    options = {"overrides": [ECHO], "output": "new/p.jsonl", "batch_size": 1}
    assert predict(xp, ["a", "b"], **options).count == 2
    before = Path("new/p.jsonl").read_text()
    for bad, error, words in (
        ("fail", ValueError, "no answer"),
        ("drop", OrchError, "0 outputs"),
        ("set", OrchError, "a set"),
    ):
        with pytest.raises(error, match=words):
            predict(xp, ["c", bad], force=True, **options)
    assert (os.listdir("new"), Path("new/p.jsonl").read_text()) == (["p.jsonl"], before)


def test_an_export_has_all_weights_and_no_secret(work, xp):
    tied = orchestrator.run(
        ["solver._target_=user.Tied", "optim.epochs=1", "label=${oc.env:A_SECRET}"]
    )
    assert "best weights" in orch("export", tied.sig, "out").stdout
    model = get_solver_from_xp(tied).model
    torch.testing.assert_close(
        load_file("out/model.safetensors"), model.state_dict(), rtol=0, atol=0
    )
    config = yaml.safe_load(Path("out/config.yaml").read_text())
    assert (config["label"], config["model"], "slurm" in config) == (
        "${oc.env:A_SECRET}",
        {"width": 64},
        False,
    )
    assert os.stat("out/model.safetensors").st_mode == os.stat("out/config.yaml").st_mode

    before = files_under(work.root)
    assert "add --force" in refusal("export", xp.sig, "out")
    assert "has none" in refusal("export", xp.sig, "other", "--adapter")
    assert "No space" in refusal(
        "export", xp.sig, "out", "solver._target_=user.Halfway", "--force", status=1
    )
    assert files_under(work.root) == before
    orch("export", xp.sig, "out", "--force", "--weights", "ema")
    torch.testing.assert_close(
        load_file("out/model.safetensors"), get_solver_from_xp(xp).ema.weights, rtol=0, atol=0
    )
    assert json.loads(Path("out/export.json").read_text())["weights"] == "ema"
    assert set(files_under(work.root)) == set(before)


def test_a_program_takes_any_batch(work, xp):
    orch("export", xp.sig, "net", "--format", "pt2", "dataset.valid.batch_size=1")
    assert sorted(os.listdir("net")) == ["config.yaml", "export.json", "model.pt2"]
    program, model = torch.export.load("net/model.pt2").module(), get_solver_from_xp(xp).model
    for size in (1, 5):
        torch.testing.assert_close(program(x := torch.randn(size, 4)), model(x))


def test_the_lm_recipe(builtin, monkeypatch):
    builtin.write("train.txt", "the cat sat on the mat. " * 40)
    builtin.write("test.txt", "the mat sat on the cat. " * 4)
    small = [
        "model.context=16",
        "model.layers=1",
        "solver.sample_bytes=12",
        "num_threads=1",
        "optim.epochs=1",
        "dataset.batch_size=8",
    ]
    status = orchestrator.run([*small, "datasource.train=train.txt"])
    Path("train.txt").unlink()
    assert 0 < evaluate(status, "test.txt").metrics["loss"] < 3

    prompts = ["the cat s", "", "on the mat. the cat sat on the m", {"prompt": "é"}]
    for temperature in (2, 0):
        overrides = [f"solver.temperature={temperature}"]
        alone, together = (
            predict(status, prompts, batch_size=n, overrides=overrides).predictions for n in (1, 3)
        )
        assert alone == together
    solver = get_solver_from_xp(status)
    assert prompts[0] + alone[0]["output"] == solver.sample(prompts[0], temperature=0)

    program = torch.export.load(export(status, "lm.pt2").output).module()
    for shape in ((1, 1), (3, 9)):
        torch.testing.assert_close(
            program(tokens := torch.randint(256, shape)), solver.model(tokens)
        )


def test_equal_requests_share_a_job_and_each_can_be_cancelled(work, xp, monkeypatch):
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
    options = {"overrides": [ECHO], "output": "p.jsonl", "wait": False}
    running = predict(xp, ["a", "wait"], batch_size=1, **options)
    first, other = evaluate(xp, wait=False), export(xp, "out", wait=False)
    assert (first.state, evaluate(xp, wait=False).job_id) == ("pending", first.job_id)
    assert (
        len({running.job_id, first.job_id, other.job_id}) == live_jobs(work, "local")[xp.sig] == 3
    )
    assert "pending already" in refusal("eval", xp.sig)
    assert "--name default" in refusal("eval", xp.sig, "data.valid=3")
    assert all(attempt["snapshot"] for attempt in orchestrator.info(xp.sig)["attempts"][1:])

    assert [job.job_id for job in orchestrator.cancel(first.job_id)] == [first.job_id]
    assert "export cancelled" in orch("cancel", other.job_id).stdout
    wait_for(Path("started").exists)
    assert list(work.root.glob(".p.jsonl*"))
    assert "predict cancelled" in orch("cancel", xp.sig).stdout
    assert "from Python" in orch("logs", running.job_id).stdout
    assert not list(work.root.glob("*p.jsonl*")) and orchestrator.info(xp.sig).state == "completed"


def test_a_source_with_nothing_to_load_is_refused_before_queueing(work, xp):
    def check(source, coming=()):
        project = find_project()
        [wanted] = expand(project, [Declared([f"continue_from={source}"])], {})
        hold_for_parent(project, wanted, coming, coming)

    shelf = Shelf(work.root)
    failed, running = (
        shelf.add("seed=1", state="failed"),
        shelf.add("seed=2", state="running", history=losses(1)),
    )
    for fine in (xp.sig, list_checkpoints(xp.folder)[0], running.sig):
        check(fine)
    check(failed.sig, {failed.sig})
    check(failed.folder, {failed.sig})
    for source, words in (
        (failed.sig, "its state is failed"),
        ("config", "not a checkpoint"),
        ("user.py", "not a"),
    ):
        with pytest.raises(UsageError, match=words):
            check(source)
    running.latest().end(xp.exit_record)
    with pytest.raises(UsageError, match="its state is completed"):
        check(running.sig)
