"""Losses as means or sums, and metrics that aren't means, each against a plain torch loop."""

import shutil

import pytest
import torch
import yaml
from feeds import UNSAVED, on_ranks
from kills import differences, recorded
from support import FIXTURES, failure, train
from torch.nn import functional as F

import orchestrator
from orchestrator import get_solver_from_xp

STYLES = [
    "sum",
    "mean_times_weight",
    "step_mean",
    "bare",
    "bare_module",
    "bare_masked",
    "bare_selected",
    "bare_regularized",
]


@pytest.fixture
def habits(project):
    shutil.copy(FIXTURES / "habits.py", project.root)
    config = yaml.safe_load((project.root / "config/config.yaml").read_text())
    config |= {
        "loss": "sum",
        "metrics": None,
        "schedule": {"name": "constant"},
        "evaluate": {"every": 0},
    }
    config["optim"] |= {
        "epochs": 2,
        "optimizer": "sgd",
        "lr": 0.5,
        "max_norm": None,
        "ema": {"use": False},
    }
    config["dataset"]["shuffle"] = False
    project.write("config/config.yaml", yaml.safe_dump(config))
    project.write("config/solver/my_solver.yaml", "_target_: habits.Habits")
    return project


def assert_equals_plain_loop(status):
    untrained = get_solver_from_xp(status, restore=False)
    model, losses = untrained.model.train(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, weight_decay=0.01)
    for inputs, targets in [*torch.utils.data.DataLoader(untrained.datasets["train"], 8)] * 2:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    inputs, targets = untrained.datasets["valid"].tensors
    valid = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).item()
    trained = get_solver_from_xp(status, load_best=False)
    torch.testing.assert_close(trained.model.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
    assert list(recorded(status)["loss"].values()) == pytest.approx(losses, rel=1e-4)
    assert status.metrics["valid"]["loss"] == pytest.approx(valid, rel=1e-4)
    assert trained.measure("valid")["loss"] == pytest.approx(valid, rel=1e-4)


@pytest.mark.parametrize("style", STYLES)
def test_each_style_of_loss_equals_a_plain_loop_with_any_accumulation(habits, style):
    for parts in (1, 4):
        assert_equals_plain_loop(train(f"loss={style}", f"optim.grad_accumulation={parts}"))


def test_on_two_ranks_losses_equal_a_plain_loop_and_metrics_cover_both(habits):
    kinds = ["gathered", "object", "forward", "by_class", "auroc", "collection", "true_mean"]
    runs = [
        [f"loss={style}", "optim.grad_accumulation=2"]
        for style in ("step_mean", "bare", "bare_masked")
    ]
    runs += [
        ["loss=bare", "fsdp.use=true", "generate.every=0"],
        *([f"metrics={kind}", UNSAVED] for kind in kinds),
    ]
    one_sample = ["metrics=auroc", "dataset.valid.num_samples=1"]  # Rank 1 has none.
    stopped = ["metrics=object", "optim.lr=0.1"]
    find = on_ranks(
        habits,
        2,
        [*runs, [*stopped, "fault.step=3"], ["metrics=kept_apart", "evaluate.every=1"], one_sample],
    )
    counts = find("metrics=kept_apart").metrics["evaluate"]["counts"]
    assert counts == find("metrics=by_class").metrics["valid"]["counts"]
    for run in runs[:4]:
        assert_equals_plain_loop(find(*run))
    for kind in kinds:
        status = find(f"metrics={kind}", UNSAVED)
        single = train(f"metrics={kind}", "label=single", UNSAVED)
        for stage in ("train", "valid"):
            expected = {
                key: value
                for key, value in single.metrics[stage].items()
                if key not in ("duration", "rank")
            }
            assert {key: status.metrics[stage][key] for key in expected} == {
                key: pytest.approx(value, rel=1e-4) for key, value in expected.items()
            }
    assert recorded(status)["f1"] == pytest.approx(recorded(single)["f1"], rel=1e-6)
    assert all(0 < share < 1 for share in recorded(status)["rank"].values())
    assert (status.metrics["generate"]["rows"], status.metrics["generate"]["ranks"]) == (
        35,
        ["rank 0", "rank 1"],
    )
    assert find(*one_sample).state == "completed"
    on_one = train(*stopped)
    assert on_one.history[0]["train"]["counts"] == on_one.history[1]["train"]["counts"]


def test_a_mean_in_a_step_that_takes_a_sum_is_refused_at_the_first_step(project, custom):
    solver = custom("""
    def step(self, batch):
        return Step((self.model(batch[0]) - batch[1]).square().mean(), 8)
    """)
    assert "Return Step.mean(loss, weight, metrics)" in failure(solver)
    assert project.statuses()[0].step == 0


def test_a_bare_sum_is_refused_where_batches_are_split(habits):
    assert "The loss that step() returns is not a mean" in failure(
        "loss=bare_sum", "optim.grad_accumulation=2"
    )


@pytest.mark.parametrize("kind", ["gathered", "object", "forward", "collection"])
def test_a_perfect_predictor_has_an_f1_of_1(habits, kind):
    status = train(f"metrics={kind}", "dataset.batch_size=2", "best.metric=f1", "best.mode=max")
    assert [entry["valid"]["f1"] for entry in status.history] == [1, 1]
    if kind == "object":  # Each stage and epoch starts from nothing. The last count is class 1's.
        datasets = get_solver_from_xp(status).datasets
        for stage, samples in [("train", slice(12)), ("valid", slice(None))]:
            assert (
                status.history[0][stage]["counts"][-1]
                == (datasets[stage].tensors[1][samples] == 1).sum()
            )


def test_a_metric_objects_state_survives_a_stop(habits):
    assert orchestrator.run(["metrics=object", "fault.step=3"]).state == "cancelled"
    assert differences(train("metrics=object"), train("metrics=object", "label=unbroken")) == []


def test_an_f1_of_each_batch_is_refused_and_a_true_mean_of_that_name_is_not(habits):
    assert "The metric 'f1' of step() is not a mean" in failure("metrics=of_batch")
    assert habits.statuses()[0].step == 1
    assert "The metric 'score' of step() is not a mean" in failure("metrics=scaled")
    assert_equals_plain_loop(train("metrics=true_mean"))
    assert_equals_plain_loop(train("metrics=noisy"))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("torch.ones(3)", "of shape (3,)"),
        ("np.ones((2, 2))", "of shape (2, 2)"),
        ("'text'", "a str"),
        ("None", "None"),
    ],
)
def test_a_metric_that_cannot_be_recorded_is_refused_by_name(project, custom, value, cause):
    solver = custom(f"""
    def step(self, batch):
        return Step(*super().step(batch)[:2], {{"odd": {value}}})
    """)
    message = failure(solver)
    assert "The metric 'odd'" in message
    assert cause in message
