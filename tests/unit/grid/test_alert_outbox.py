"""Which events go into which message, whoever sends them."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.grid import alert_outbox
from orchestrator.grid.alert_outbox import Event, Outbox

END = Event("end", "end", "1 failed", "")


def failure(key, cause="failed: ValueError: step 1"):
    return Event(key, "failure", cause, key)


class Service:
    def __init__(self):
        self.messages, self.is_up = [], True

    def __call__(self, events):
        self.messages.append([event.key for event in events])
        return self.is_up


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(alert_outbox, "QUIET_SECONDS", 0)
    return Service()


@pytest.fixture
def notice(tmp_path, service):
    """Do what a process does that has noticed an event."""

    def add_and_deliver(event):
        Outbox(tmp_path).add(event)
        return Outbox(tmp_path).deliver("to", service)

    return add_and_deliver


def test_a_burst_that_many_processes_notice_is_one_message(tmp_path, service, notice, monkeypatch):
    monkeypatch.setattr(alert_outbox, "QUIET_SECONDS", 600)
    monkeypatch.setattr(alert_outbox, "MAX_GATHER_SECONDS", 600)
    keys = [f"xp{number}" for number in range(8)]
    with ThreadPoolExecutor(16) as pool:
        noticing = [pool.submit(notice, failure(key)) for key in keys * 2]
        while Outbox(tmp_path).keys() != keys:
            time.sleep(0.01)
        notice(END)
    assert all(future.result() for future in noticing)
    assert service.messages == [["end", *keys]]


def test_a_known_cause_waits_for_a_new_one_or_for_the_end(service, notice):
    notice(failure("a"))
    notice(failure("b", "failed: ValueError: step 22"))
    assert service.messages == [["a"]]
    notice(failure("c", "failed (out of memory)"))
    notice(failure("d"))
    notice(END)
    notice(END)
    assert service.messages == [["a"], ["b", "c"], ["d", "end"]]


def test_a_known_cause_is_news_again_later(service, notice, monkeypatch):
    notice(failure("a"))
    monkeypatch.setattr(alert_outbox, "REPEAT_SECONDS", 0)
    notice(failure("b"))
    assert service.messages == [["a"], ["b"]]


def test_a_dead_service_is_left_alone_until_the_end_and_misses_nothing(service, notice):
    service.is_up = False
    assert not notice(failure("a"))
    notice(failure("b", "failed (hang)"))
    assert service.messages == [["a"]]
    service.is_up = True
    assert notice(END)
    assert service.messages[1:] == [["a", "b", "end"]]


def test_another_host_sends_what_one_could_not(service, notice, monkeypatch):
    service.is_up = False
    notice(END)
    service.is_up = True
    assert not notice(END)
    assert len(service.messages) == 1
    monkeypatch.setattr(alert_outbox.socket, "gethostname", lambda: "login")
    notice(END)
    assert service.messages == [["end"], ["end"]]


def test_the_end_arrives_although_the_sender_of_a_failure_was_killed(
    tmp_path, service, notice, monkeypatch
):
    def killed(events):
        raise SystemExit

    Outbox(tmp_path).add(failure("a"))
    with pytest.raises(SystemExit):
        Outbox(tmp_path).deliver("to", killed)
    monkeypatch.setattr(alert_outbox, "SENDING_SECONDS", 0.3)
    notice(END)
    assert service.messages == [["a", "end"]]
