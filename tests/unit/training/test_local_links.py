"""Sums over the ranks of one machine, with a thread for each rank."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator.training import local_links
from orchestrator.training.control_group import ControlGroup
from orchestrator.worker.failures import _has_lost_a_peer


def linked(size):
    barrier, values = threading.Barrier(size), [None] * size

    def link(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        return local_links.link_ranks(rank, size, gather)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(link, range(size)))


def test_all_ranks_get_the_same_sums_to_the_bit():
    numbers = [[1e16, 1], [1.0, float("inf")], [-1e16, 0], [1.0, True]]
    waits = [links.start_sum(own) for links, own in zip(linked(4), numbers, strict=True)]
    assert [wait() for wait in waits] == [[1.0, float("inf")]] * 4


def test_a_sum_that_nobody_waited_for_is_not_taken_for_the_next():
    ranks = linked(2)
    earlier = [links.start_sum([1]) for links in ranks]
    later = [links.start_sum([10, 20]) for links in ranks]
    assert [wait() for wait in later + earlier] == [[20, 40], [20, 40], [2], [2]]


@pytest.mark.parametrize("step", ["Listener", "Client"])
def test_no_rank_is_linked_unless_all_are(monkeypatch, step):
    real, failures = getattr(local_links, step), [ConnectionRefusedError()]

    def fails_once(*arguments, **keywords):
        try:
            error = failures.pop()
        except IndexError:
            return real(*arguments, **keywords)
        raise error

    monkeypatch.setattr(local_links, step, fails_once)
    assert linked(3) == [None] * 3


def test_the_sockets_are_in_private_folders_that_are_gone_afterwards(monkeypatch):
    connect, modes = local_links.Client, {}

    def noting(address):
        folder = Path(address).parent
        modes[folder] = folder.stat().st_mode & 0o777
        return connect(address)

    monkeypatch.setattr(local_links, "Client", noting)
    assert all(linked(3))
    assert list(modes.values()) == [0o700] * 2
    assert not any(map(Path.exists, modes))


def test_the_end_of_another_rank_is_not_this_ranks_fault():
    ranks = linked(2)
    group = ControlGroup(alone=True)
    group._local_links = ranks.pop()
    wait = group.start_sum([1])
    ranks.clear()
    for call in (wait, lambda: group.start_sum([1])):
        with pytest.raises(RuntimeError) as raised:
            call()
        assert _has_lost_a_peer(raised.value)
