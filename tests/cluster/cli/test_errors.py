"""Mistakes in a command that only a cluster can tell."""

from in_process import refusal


def test_a_mistyped_partition(plain, slurm):
    assert "Did you mean 'scavenge'" in refusal(plain, "launch", "--partition", "scavange")
