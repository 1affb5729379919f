"""The registry, the rule that only back ends know their names, and the fake back end."""

import ast
import json
import re

import pytest
from fake_backend import FakeJob
from in_process import orch
from support import REPOSITORY, endings, launch

import orchestrator
from orchestrator.backends import registry
from orchestrator.errors import BackendError, UsageError

NAMES = {*registry.backend_names(), "dora", "foreground"}
HOLDS_A_NAME = re.compile(
    r"(spec|profile)\.backend\b|(backend|source|Foreground|Backend)\.name\b|\bDORA\b"
)


def name_comparisons(source):
    """The expressions in which Python source tells back ends apart by name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Match) and "backend" in ast.unparse(node.subject):
            yield ast.unparse(node.subject)
        if not isinstance(node, ast.Compare) or isinstance(node.ops[0], ast.Is | ast.IsNot):
            continue
        text = ast.unparse(node)
        literals = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
        if HOLDS_A_NAME.search(text) or ("backend" in text and literals & NAMES):
            yield text


@pytest.mark.parametrize(
    "line",
    [
        "attempt.spec.backend == 'slurm'",
        "spec.backend != Foreground.name",
        "backend in ('slurm', 'ray')",
        "self.backend.name == other",
        "kind == DORA",
    ],
)
def test_the_rule_sees_each_way_to_compare_a_name(line):
    assert list(name_comparisons(line)) == [line]


def test_no_code_outside_backends_compares_a_name():
    package = REPOSITORY / "orchestrator"
    sources = {path.relative_to(package): path.read_text() for path in package.rglob("*.py")}
    comparisons = [
        f"{path}: {comparison}"
        for path, source in sources.items()
        if path.parts[0] != "backends" and re.search(r"\bbackend\b|Foreground|\bDORA\b", source)
        for comparison in name_comparisons(source)
    ]
    assert not comparisons, "Declare a capability in backends/base.py, and test that instead."


@pytest.mark.parametrize("name", ["slurn", "foreground", "dora", "../local"])
def test_only_back_ends_can_be_submitted_to(plain, name):
    with pytest.raises(UsageError, match=f"no back end '{name}'.*Choose from: local, ray, slurm"):
        orchestrator.launch([], backend=name)


@pytest.mark.parametrize(
    ("event", "state", "reason"),
    [
        (lambda job: job, "pending", None),
        (lambda job: job.start(), "running", None),
        (lambda job: job.finish(), "completed", None),
        (lambda job: job.fail(), "failed", "exception"),
        (lambda job: job.preempt(), "pending", "requeued: preempted"),
        (lambda job: job.kill("node failure", ["node1"]), "failed", "node failure"),
        (lambda job: job.start().lose(), "failed", "killed"),
        (lambda job: job.lose(), "failed", "never started"),
        (lambda job: job.cancel(), "cancelled", None),
    ],
)
def test_what_a_fake_job_does_shows_in_its_status(fake_backend, plain, event, state, reason):
    sig = launch("x=1").sig
    event(fake_backend.job(sig))
    status = orchestrator.info(sig)
    assert (status.state, status.reason) == (state, reason)


def test_a_preempted_fake_job_goes_on_as_a_new_attempt(fake_backend, plain):
    sig = launch("x=1").sig
    fake_backend.job("x=1").preempt().finish([{"valid": {"loss": 2.0}}])
    record = orchestrator.info(sig).record()
    assert endings(record) == [("requeued", "preempted"), ("completed", None)]
    assert record["metrics"] == {"valid": {"loss": 2.0}}


def test_the_fake_scheduler_can_refuse_and_fail_to_answer(fake_backend, plain):
    fake_backend.refusal = "Invalid account."
    with pytest.raises(BackendError, match="Invalid account"):
        launch("x=1")
    fake_backend.refusal, fake_backend.answers_submissions = None, False
    with pytest.raises(BackendError, match="didn't answer"):
        launch("x=1")
    status = launch("x=1")
    assert (status.state, len(fake_backend.jobs)) == ("pending", 1)
    fake_backend.is_down = True
    assert orchestrator.info(status.sig).state == "unknown"
    fake_backend.is_down = False
    orchestrator.cancel(status.sig)
    assert not fake_backend.live


def test_an_xp_stays_readable_without_the_back_end_that_ran_it(fake_backend, plain, monkeypatch):
    sig = launch("x=1").sig
    fake_backend.finish_all()
    with monkeypatch.context() as patch:
        patch.delitem(registry._registered, "fake")
        assert orchestrator.info(sig).record()["state"] == "completed"


def test_a_failed_or_finished_xp_gets_a_new_job_only_when_asked(fake_backend, plain):
    def attempts_after(*flags):
        [record] = json.loads(orch("grid", "g", "--json", *flags).stdout)
        return [attempt["state"] for attempt in record["attempts"]]

    plain.grid("g", "launcher(x=1)")
    fake_backend.on_submit = FakeJob.fail
    orch("grid", "g", status=1)
    fake_backend.on_submit = FakeJob.finish
    assert attempts_after("--retry", "-i", "0.005") == ["failed", "completed"]
    assert attempts_after("--replace-done") == ["failed", "completed", "completed"]
    assert "--yes" in orch("grid", "g", "--clear", status=2).stderr
    assert attempts_after() == ["failed", "completed", "completed"]
