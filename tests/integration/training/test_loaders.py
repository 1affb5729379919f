"""Map-style data: users' DataLoaders and samplers, loader workers, and the names of splits."""

import json

import pytest
import torch
from feeds import (
    EVERYTHING,
    UNSAVED,
    add_feeding,
    batches,
    epochs,
    on_ranks,
    refusal_on_two_ranks,
    updates,
)
from in_process import orch
from support import failure, train

import orchestrator

LOADERS = ["loader", "loader_seeded", "weighted", "buckets"]


@pytest.fixture
def feeding(project):
    return add_feeding(project)


def test_a_loader_gives_the_batches_that_it_gives_a_plain_loop(feeding):
    loader = torch.utils.data.DataLoader(
        EVERYTHING, 8, shuffle=True, generator=torch.Generator().manual_seed(3)
    )
    plain = [sorted(batch) for _ in range(2) for batch in loader.batch_sampler]
    status = train("source=loader_seeded")
    assert batches(status) == plain
    assert status.metrics["valid"]["seen"] == EVERYTHING


def test_samplers_decide_how_often_a_sample_is_seen(feeding):
    first, second = epochs(train("source=weighted"))
    assert (len(first), len(second)) == (40, 40)
    assert min(first + second) >= 50
    assert first != second
    buckets = train("source=buckets")
    assert epochs(buckets) == [EVERYTHING] * 2
    assert len({len(batch) for batch in batches(buckets)}) > 5


@pytest.mark.parametrize("source", LOADERS)
@pytest.mark.parametrize("length", ["null", "7"])
def test_a_loader_resumes_where_it_was_with_any_workers(feeding, source, length):
    shared = [f"source={source}", f"optim.updates_per_epoch={length}", "optim.epochs=4"]
    shared += ["valid.every=0"]
    unbroken = train(*shared, "label=unbroken", UNSAVED)
    for workers, step in enumerate([3, 13, 17]):
        status = orchestrator.run([*shared, f"fault.step={step}", f"dataset.num_workers={workers}"])
        assert status.state == "cancelled"
    assert updates(train(*shared)) == updates(unbroken)


def test_a_loaders_batch_is_the_global_one_unless_it_divides_itself(feeding):
    """Some of these batches have fewer samples than there are ranks and steps of accumulation."""
    single = {source: train(f"source={source}", "label=single", UNSAVED) for source in LOADERS}
    runs = [[f"source={source}", "optim.grad_accumulation=2", UNSAVED] for source in LOADERS]
    find = on_ranks(feeding, 2, [*runs, ["source=distributed"]])
    for source, accumulation, _ in runs:
        expected, status = single[source.removeprefix("source=")], find(source, accumulation)
        assert updates(status) == [
            [*rest, pytest.approx(noise, abs=2e-3)] for *rest, noise in updates(expected)
        ]
        assert status.metrics["valid"]["seen"] == expected.metrics["valid"]["seen"]
        assert status.metrics["valid"]["loss"] == pytest.approx(
            expected.metrics["valid"]["loss"], rel=1e-4
        )
    divided = find("source=distributed")
    assert [set(samples) for samples in epochs(divided)] == [set(range(99))] * 2
    assert len(batches(divided)[0]) == 8
    assert batches(divided)[0] != batches(divided)[13]  # Somebody has called set_epoch.
    assert divided.metrics["valid"]["seen"] == list(range(99))  # Without the sample that pads.


@pytest.mark.parametrize("source", ["numbers", "whole", "reads_solver"])
@pytest.mark.parametrize(
    ("change", "length"), [("level", "null"), ("level", "5"), ("each_step", "5")]
)
def test_workers_see_what_a_hook_has_changed(feeding, source, change, length):
    shared = [
        f"source={source}",
        f"change={change}",
        f"optim.updates_per_epoch={length}",
        "optim.epochs=3",
        "valid.every=0",
    ]
    alone = train(*shared, UNSAVED)
    with_workers = train(*shared, "dataset.num_workers=2", "label=workers")
    assert updates(with_workers) == updates(alone)
    levels = [int(noise[0]) for _, _, noise in updates(alone)]
    assert levels == (
        [epoch for epoch, _, _ in updates(alone)] if change == "level" else list(range(15))
    )


def test_a_dataset_that_differs_between_ranks_is_refused(feeding):
    assert "every rank must return all of it" in refusal_on_two_ranks(feeding, "source=sharded")


def test_all_ranks_have_one_order_of_a_set(project, custom, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    solver = custom("""
    def build_datasets(self):
        points = Points(48, 0)
        return {"train": [points[int(name)] for name in {str(index) for index in range(48)}]}
    """)
    project.orch("run", "-d", solver, "optim.epochs=1")
    assert project.states() == ["completed"]


def test_loaders_that_share_a_generator_leave_each_other_alone(feeding):
    shared = ["source=shared_generator", "optim.epochs=4", UNSAVED]
    status = train(*shared)
    assert len(set(map(tuple, epochs(status)))) == 4
    assert epochs(train(*shared, "valid.every=0")) == epochs(status)


def test_an_epoch_is_one_pass_over_a_dataset_that_grows(feeding):
    status = train("change=size", "dataset.batch_size=4", "optim.epochs=3", "dataset.num_workers=1")
    assert epochs(status) == [list(range(size)) for size in (20, 40, 60)]


def test_a_datasets_own_generator_draws_the_same_with_any_workers(feeding):
    alone = train("source=own_noise")
    assert orchestrator.run(["source=own_noise", "label=b", "fault.step=5"]).state == "cancelled"
    assert updates(train("source=own_noise", "label=b", "dataset.num_workers=2")) == updates(alone)
    noise = [value for _, _, values in updates(alone) for value in values]
    assert len(set(noise)) > 0.8 * len(noise)
    assert updates(train("source=own_noise", "noise_seed=1")) != updates(alone)


def test_getitems_is_used_unless_it_draws(feeding):
    assert {value for _, _, noise in updates(train("source=batchwise")) for value in noise} == {5}
    assert updates(train("source=batchwise_noise")) == updates(train("source=numbers"))


SPLITS = """
    def build_datasets(self):
        return {{name: Points(size, 0) for name, size in {sizes}.items()}}

    def step(self, batch):
        from orchestrator import Gathered
        return Step(*super().step(batch)[:2], {{"samples": Gathered(len, batch[0])}})
"""


def test_val_and_test_do_what_their_names_say_and_results_tell_their_source(project, custom):
    status = train(
        custom(SPLITS.format(sizes={"train": 48, "val": 10, "test": 13})), "valid_offsets=[9,0,9]"
    )
    assert (status.metrics["valid"]["samples"], status.metrics["evaluate"]["samples"]) == (10, 13)
    assert json.loads(orch("info", status.sig, "--json").stdout)["sources"] == {
        "valid": {"split": "val", "weights": "EMA weights of step 18"},
        "evaluate": {"split": "test", "weights": "best EMA weights, of epoch 2"},
    }
    assert "best EMA weights, of epoch 2, on the test split" in orch("info", status.sig).stdout
    assert (
        "Evaluate is of the test split, with the best EMA weights, of epoch 2."
        in status.attempt.log().read_text()
    )
    assert "on the test split" in orch("eval", status.sig).stdout

    without_test = train(
        custom(SPLITS.format(sizes={"train": 48, "validation": 10})), "label=other"
    )
    assert without_test.heartbeat.sources["evaluate"]["split"] == "validation"


@pytest.mark.parametrize("extra", ["holdout", "val", "evaluate"])
def test_a_split_that_no_stage_would_read_is_refused(project, custom, extra):
    body = SPLITS.format(sizes={"train": 48, "valid": 8, "test": 8, extra: 8})
    message = failure(custom(body))
    assert (
        f"gives {'test' if extra == 'evaluate' else extra!r}, which no stage would read" in message
    )
    assert project.statuses()[0].step == 0


def test_a_stage_of_the_solvers_own_may_read_any_split(project, custom):
    body = SPLITS.format(sizes={"train": 48, "ood": 9, "forgotten": 8})
    status = train(custom(f"{body}\n    def evaluate(self):\n        return self.measure('ood')"))
    assert (
        status.metrics["evaluate"]["samples"],
        status.heartbeat.sources["evaluate"]["split"],
    ) == (9, "ood")
    assert "No stage or hook has read the split 'forgotten'" in status.attempt.log().read_text()


def test_a_loop_of_the_solvers_own_may_read_a_train_split_smaller_than_a_batch(project, custom):
    solver = custom("""
    def train(self):
        return {"rows": sum(len(batch[0]) for batch in self.batches("train"))}
    """)
    assert train(solver, "data.train=5").metrics["train"]["rows"] == 5


def test_the_log_opens_with_the_data_the_passes_and_the_weights(project):
    opening = train("data.train=1000").attempt.log().read_text().splitlines()[1:4]
    assert [line.partition("] ")[2] for line in opening] == [
        "Data: train has 1,000 samples; valid has 21 samples.",
        "Training: 3 epochs of 6 updates: 0.144 passes over the train split, so only "
        "14.4% of it is ever seen.",
        "Validation uses the EMA of the weights (decay 0.9). The best state has the lowest loss.",
    ]
    log = train("optim.updates_per_epoch=null", "optim.ema.use=false").attempt.log().read_text()
    assert "Training: 3 epochs of 6 updates: 3 passes over the train split." in log
    assert "Validation uses the model's own weights" in log
