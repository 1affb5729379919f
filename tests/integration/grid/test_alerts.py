"""Alerts, sent by real jobs through apprise to a server on loopback."""

import os
import stat
import subprocess

import pytest
from dora_projects import HYDRA, DoraLab
from in_process import orch
from leaking import leaks
from support import wait_for
from unattended import wait_for_end
from webhook import SECRET_PATH, webhook

import orchestrator
from orchestrator.grid import alert_outbox, alerts
from orchestrator.project.discovery import find_project
from orchestrator.scheduling.launches import Launch


@pytest.fixture
def server():
    with webhook() as started:
        yield started


def notify(sandbox, settings):
    with open(sandbox.root / "pyproject.toml", "a") as file:
        file.write(f"\n[tool.orch.notify]\n{settings}\n")


def test_failures_and_the_end_are_each_told_once_with_nobody_watching(plain, server):
    notify(plain, f'urls = ["{server.url}"]')
    plain.grid("g", "for x in (3, 2): launcher(x=x)\nfor x in range(3): launcher(x=x, fail=True)")
    orch("grid", "g", "--no-monitoring")
    _, best, *failed = wait_for_end(plain)
    assert server.text.count("g has ended: 2 completed, 3 failed") == 1
    assert f"Lowest final valid.loss: 2, by {best.sig} x=2" in server.text
    assert "failed: ValueError: asked to fail" in server.text
    assert [server.text.count(status.sig) for status in failed] == [1, 1, 1]
    assert len(server.messages) <= 2

    server.messages.clear()
    orch("grid", "g", status=1)
    assert server.messages == []
    plain.grid("g", "launcher(x=0, fail=True)\nlauncher.best([launcher(x=7)], 'valid.loss', 'min')")
    orch("grid", "g", status=1)
    [message] = server.messages
    assert "valid.loss=7, by " in message["message"] and failed[0].sig not in message["message"]


def test_a_failure_is_told_while_the_grid_goes_on_and_only_the_chosen_events(plain, server):
    plain.write("../user-config/orch/notify.toml", 'urls = "${WHERE}"\nevents = ["failure"]')
    plain.write(".env", f"WHERE={server.url}")
    plain.grid("g", "launcher(fail=True)\nlauncher(gate='go')")
    orch("grid", "g", "--no-monitoring")
    wait_for(lambda: server.messages)
    plain.write("go", "")
    wait_for_end(plain)
    assert [message["title"] for message in server.messages] == ["g: 1 XP failed"]


def test_a_dead_endpoint_holds_up_no_xp_and_shows_in_the_status(plain, server):
    server.is_open.clear()
    notify(plain, f'urls = ["{server.url}"]')
    plain.grid("g", "launcher(fail=True)\nlauncher.after(launcher(gate='go'))(x=2)")
    orch("grid", "g", "--no-monitoring")
    wait_for(server.was_called.is_set)
    plain.write("go", "")
    assert [status.state for status in wait_for_end(plain)] == ["failed", "completed", "completed"]
    result = orch("status")
    assert "An alert didn't reach URL 1 of [tool.orch.notify]" in result.stderr
    assert SECRET_PATH not in result.stderr


def test_a_url_reaches_no_log_and_no_file_that_others_can_read(plain, server):
    os.umask(0o022)
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        subprocess.run([*git, *command], cwd=plain.root, check=True)
    notify(plain, f'urls = ["{server.url}"]')
    plain.grid("g", "launcher.command('cat pyproject.toml')()")
    orch("grid", "g")
    assert "${NOTIFY_URL}" in orch("logs", plain.statuses("g")[0].sig).stdout
    holders = leaks(plain.root / "outputs", SECRET_PATH)
    assert {path.name for path in holders} <= {"pyproject.toml"}
    assert not any(path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH) for path in holders)


@pytest.mark.parametrize(
    "settings, message",
    [
        ('url = "json://127.0.0.1/hush-hush"', "Did you mean 'urls'"),
        ('urls = ["json://127.0.0.1/hush-hush", 3]', "must be a list of texts"),
        ('urls = ["nosuch://hush-hush"]', "URL 1 of [tool.orch.notify]"),
        ('urls = ["json://127.0.0.1/hush-hush"]\nevents = ["done"]', "has the event 'done'"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_is_submitted(plain, settings, message):
    notify(plain, settings)
    plain.grid("g", "launcher()")
    error = orch("grid", "g", status=2).stderr
    assert message in error and SECRET_PATH not in error
    assert plain.statuses() == []


def test_a_variable_that_is_not_set_is_named(plain):
    notify(plain, 'urls = ["$NO_SUCH_VARIABLE"]')
    plain.grid("g", "launcher()")
    assert "since NO_SUCH_VARIABLE is not set" in orch("grid", "g", "--dry-run").stderr


def test_asking_for_alerts_does_not_change_the_kind_of_a_project(builtin):
    DoraLab(builtin, HYDRA)
    before = type(find_project())
    notify(builtin, "urls = []")
    assert type(find_project()) is before
    builtin.write("config/config.yaml", "x: 0")
    builtin.write("pyproject.toml", "[tool.orch]\n[tool.orch.notify]\nurls = []")
    assert type(find_project()) is not before


def test_an_edit_of_the_settings_repeats_no_alert_and_stops_no_watch(
    fake_backend, plain, server, monkeypatch
):
    monkeypatch.setattr(alert_outbox, "QUIET_SECONDS", 0)
    notify(plain, f'urls = ["$LATER", "{server.url}"]')
    plain.grid("g", "launcher(x=1)\nlauncher(x=2)")
    outcome = orchestrator.run_grid("g", monitor=False, silent=True)
    project = find_project()
    launch = Launch.read(project.store, "g")
    fake_backend.jobs[0].fail()
    fake_backend.jobs[1].fail("hang")  # It is going to be retried.
    alerts.send_due(project, launch, plain.statuses("g"), has_ended=False)
    with webhook() as other:
        monkeypatch.setenv("LATER", other.url)
        alerts.send_due(project, launch, plain.statuses("g"), has_ended=False)
    titles = [message["title"] for message in server.messages]
    assert titles == [message["title"] for message in other.messages] == ["g: 1 XP failed"]
    assert (launch.folder / "alerts" / launch.run_id).stat().st_mode & 0o077 == 0

    plain.write("pyproject.toml", "[tool.orch")
    assert [status.state for status in outcome.tend([0, 1])] == ["failed", "pending"]


def test_the_end_counts_the_xps_that_have_no_signature(fake_backend, plain, server):
    notify(plain, f'urls = ["{server.url}"]\nevents = ["end"]')
    plain.grid("g", "launcher(gate=launcher.best([launcher()], 'valid.loss', 'min'))")
    fake_backend.on_submit = lambda job: job.fail()
    orch("grid", "g", status=2)
    assert [message["title"] for message in server.messages] == ["g has ended: 1 waiting, 1 failed"]
