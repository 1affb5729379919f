"""Hooks that keep a few cores busy with useful work until the last test ends."""

import gc
import logging
import os
import sys

import pytest

# Threads that spin while they wait take the cores from the other tests' processes. This is read
# when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
gc.set_threshold(500_000)  # Until the tests are collected. What they import stays for good.

LONG = (
    "test_a_lost_worker_and_a_lost_node_change_nothing",
    "test_an_installed_orch_follows",
    "test_a_job_at_its_time_limit_loses",
    "test_random_kills_change_nothing",
    "test_layouts_",
    "test_a_preempted_example_ends",
    "test_requeues_are_bounded_and_need_progress",
    "test_three_ranks_resume",
    "test_a_job_that_slurm_requeues_onto_the_failed_node",
    "test_my_grid_beats_the_unigram_entropy",
    "test_a_job_that_slurm_ends_at_its_time_limit",
    "test_the_watchdog_dumps_every_rank",
    "test_a_preempted_mode_runs_again",
    "test_a_job_that_does_not_stop_is_killed",
    "test_a_solver_saves_at_the_limit",
    "test_a_job_of_two_ranks_is_requeued",
    "test_a_requeued_job_keeps_its_snapshot",
    "test_fsdp_resumes_on_any_number_of_ranks",
    "test_a_job_that_slurm_requeues_is_one_run",
    "test_a_preempted_job_on_two_nodes",
)
"""How the longest tests' names begin. Those that compute alternate with those that wait."""


def _place(item):
    return next((place for place, start in enumerate(LONG) if item.name.startswith(start)), None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Begin each worker's share of the list, as xdist's `worksteal` cuts it, with long tests."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    if workers == 1:
        return
    long = sorted((item for item in items if _place(item) is not None), key=_place)
    rest, ordered = [item for item in items if _place(item) is None], []
    for worker in range(workers):
        first = long[worker::workers]
        others = max(0, (len(items) - len(ordered)) // (workers - worker) - len(first))
        ordered, rest = [*ordered, *first, *rest[:others]], rest[others:]
    items[:] = [*ordered, *rest]


def _silence_torchs_telemetry():
    """pytest listens to loggers that don't propagate, and torch then describes all that it does."""
    for name in ("torch.__trace", "c10d-NullHandler-dcp_logger"):
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.disabled = logger.propagate = True


def pytest_collection_finish():
    """Keep torch to one thread, and freeze its million objects, so that collections skip them."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        _silence_torchs_telemetry()
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)
