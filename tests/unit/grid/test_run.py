"""What `orch run` refuses before it starts a rank."""

from in_process import orch


def test_a_batch_that_does_not_divide_names_both_numbers(project):
    error = orch("run", "--nproc-per-node=3", status=2).stderr
    assert "dataset.batch_size=8" in error
    assert "3 ranks" in error
    assert (
        "dataset.valid.batch_size=5"
        in orch("run", "-d", "dataset.valid.batch_size=5", status=2).stderr
    )
    assert not project.statuses()
