"""Metrics from real processes and real writers, across stops and kills."""

import signal

import orchestrator
from orchestrator.experiment.results import returned_value
from orchestrator.experiment.steps import read_steps


def points(status):
    series = read_steps(status.folder).items()
    return {name: dict(zip(found.steps, found.values, strict=True)) for name, found in series}


def test_lines_are_recorded_before_a_stopped_attempt_ends(plain):
    plain.write(
        "plain.py",
        """
        import os, signal, subprocess, time

        def main(cfg):
            subprocess.run('''echo '{"step": 1, "loss": 2}' >> "$ORCH_METRICS"''', shell=True)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
        """,
    )
    assert plain.fork("run").wait() == 1
    [status] = plain.statuses()
    assert (status.state, status.metrics) == ("cancelled", {"step": {"loss": 2}})


RESUMING = """
    import os, signal
    import dora, flashy.loggers.tensorboard, tensorboardX, torch
    from torch.utils.tensorboard import SummaryWriter

    def main(cfg):
        xp = dora.get_xp()
        saved = xp.folder / "saved"
        first = int(saved.read_text()) if saved.exists() else 0
        flashys = flashy.loggers.tensorboard.TensorboardLogger.from_xp()
        simple = SummaryWriter(xp.folder / f"runs/{first}")
        unclosed = tensorboardX.SummaryWriter(str(xp.folder / "x"))
        for epoch in range(first, 4):
            xp.link.push_metrics({"valid": {"loss": 9 - epoch}})
            flashys.log_metrics("valid", {"loss": 0}, epoch)
            simple.add_scalar("simple", epoch, epoch)
            simple.add_scalar("tensor", epoch, epoch, new_style=True, double_precision=True)
            simple.add_text("text", "no scalar", epoch)
            saved.write_text(str(epoch + 1))
            if epoch == 1:
                simple.flush()
                os.kill(os.getpid(), signal.SIGKILL)
        unclosed.add_scalars("pair", {"a": 1, "b": 2}, 5)
        simple.add_hparams({"lr": 1}, {"score": 3})
        return torch.ones(1, requires_grad=True) / 2, 4
"""


def test_a_killed_main_keeps_its_pushed_epochs_and_its_scalars(plain):
    plain.write("plain.py", RESUMING)
    assert plain.fork("run").wait() == -signal.SIGKILL
    assert plain.fork("run").wait() == 0
    [status] = plain.statuses()
    assert [epoch["valid"]["loss"] for epoch in status.history] == [9, 8, 7, 6]
    each = {epoch: epoch for epoch in range(4)}
    assert points(status) == {
        "simple": each,
        "tensor": each,
        "pair/a": {5: 1},
        "pair/b": {5: 2},
        "score": {0: 3},
    }
    assert returned_value(status.folder) == (0.5, 4)
    [row] = orchestrator.ls(best=True, sort="result.0").rows
    assert (row["epoch"], row["valid.loss"], row["result.0"]) == (4, 6, 0.5)
