"""Iterable datasets, sharded or not: each sample counts once, also over a stop."""

import io
import json
import tarfile
from collections import Counter

import pytest
from feeds import EVERYTHING, UNSAVED, add_feeding, batches, epochs, on_ranks, updates
from kills import differences
from support import failure, train

import orchestrator
from orchestrator.training.progress import Progress

UNDIVIDED = [
    "whole",
    "unseeded",
    "seeded_by_rank",
    "unseeded_in_init",
    "in_place",
    "empty_state",
    "stream_loader",
    "hf",
]
DIVIDED = [
    "by_rank",
    "unevenly",
    "divided_loader",
    "hf_split",
    "wds",
    "wds_detshuffle",
    "web_loader",
    "subclassed",
    "wds_batched",
]
KEEPS_LAST_BATCH = [
    "wds_batched",
    "subclassed",
    "stream_loader",
    "divided_loader",
    "web_loader",
    "torchs_example",
]
RESHUFFLED = ["unseeded", "seeded_by_rank", "in_place", "hf", "hf_split", "wds", "wds_detshuffle"]
STOPPED_OFTEN = ["seeded_by_rank", "stream_loader", "unevenly", "hf_split"]
"""These also stop in the first pass and at the end of one. The others stop once, in the second."""


@pytest.fixture
def feeding(project, monkeypatch):
    """A project with the numbers to 100 in four unequal files, for Hugging Face and WebDataset."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    for start, stop in [(0, 37), (37, 50), (50, 81), (81, 100)]:
        lines = "".join(json.dumps({"index": index}) + "\n" for index in range(start, stop))
        with tarfile.open(
            project.write(f"shards/{start:02}.jsonl", lines).with_suffix(".tar"), "w"
        ) as archive:
            for index in range(start, stop):
                member = tarfile.TarInfo(f"{index:03}.cls")
                member.size = 3
                archive.addfile(member, io.BytesIO(b"%03d" % index))
    return add_feeding(project)


def assert_each_sample_counts_once(status, source):
    """A pass drops only what fills no batch. The XP has validated twice."""
    for samples in epochs(status):
        assert len(samples) == len(set(samples)) == (100 if source in KEEPS_LAST_BATCH else 96), (
            source
        )
    seen = [entry["valid"]["seen"] for entry in status.history if "valid" in entry]
    assert seen == [EVERYTHING] * 2, source


def three_passes(source):
    """The overrides, and the whole batches in a pass. Some sources have batches of their own."""
    overrides = [f"source={source}", "optim.epochs=3", "valid.every=2"]
    if source in KEEPS_LAST_BATCH:
        return overrides, 12
    return [*overrides, "dataset.batch_size=24"], 4


def stopped_runs(source):
    """The attempts of an XP that is stopped in its second pass, with a worker, and then ends."""
    overrides, steps = three_passes(source)
    shared = [*overrides, "label=stopped"]
    in_second_pass = [f"fault.step={2 * steps - 1}", "dataset.num_workers=1"]
    if source in STOPPED_OFTEN:
        stops = [[f"fault.step={steps // 2}"], in_second_pass, [f"fault.step={2 * steps}"], []]
        return [[*shared, *stop] for stop in stops]
    return [[*shared, "valid.every=0", *stop] for stop in (in_second_pass, [])]


@pytest.mark.parametrize("sources", [UNDIVIDED, DIVIDED], ids=["undivided", "divided"])
def test_on_two_ranks_each_sample_counts_once_and_a_stop_changes_nothing(feeding, sources):
    runs = []
    for source in sources:
        overrides, _ = three_passes(source)
        runs += [[*overrides, "label=unbroken", UNSAVED], *stopped_runs(source)]
    find = on_ranks(feeding, 2, runs)
    for source in sources:
        overrides, steps = three_passes(source)
        unbroken = find(f"source={source}", "label=unbroken")
        assert_each_sample_counts_once(unbroken, source)
        assert updates(find(f"source={source}", "label=stopped")) == updates(unbroken), source
        if source in UNDIVIDED:
            alone = train(*overrides, "valid.every=0", UNSAVED)
            assert batches(alone) == batches(unbroken), source
        if source in RESHUFFLED:
            assert batches(unbroken)[0] != batches(unbroken)[steps], source


def test_on_two_ranks_a_run_goes_on_from_the_end_of_a_pass_and_one_rank_may_read_alone(feeding):
    runs = [
        [f"source={source}", "generate.every=1"]
        for source in ("whole", "by_rank", "loader_in_order")
    ]
    longer = ["source=seeded_by_rank", "label=longer"]
    find = on_ranks(
        feeding, 2, [*runs, ["source=stated"], ["source=seeded_by_rank", "optim.epochs=1"]]
    )
    firsts = [find(*run).metrics["generate"]["first"] for run in runs]
    assert firsts == [[0, 1, 2, 3], [0, 2, 4, 6], [0, 1, 2, 3, 4, 5]]
    assert epochs(find("source=stated")) == [sorted(EVERYTHING * 2)] * 2
    find = on_ranks(feeding, 2, [[*longer, f"resume_from={find('optim.epochs=1').sig}"]])
    assert batches(find(*longer)) == batches(train("source=seeded_by_rank", "label=single"))[12:]


def test_a_stream_that_a_hook_puts_in_place_starts_anew_and_resumes(feeding):
    assert orchestrator.run(["source=whole", "change=stream", "fault.step=7"]).state == "cancelled"
    assert epochs(train("source=whole", "change=stream")) == [EVERYTHING[20:60], EVERYTHING[40:80]]


def test_samples_that_were_held_out_of_a_shuffled_stream_stay_out(feeding):
    first, *later = epochs(train("source=hf_cut", "optim.epochs=3"))
    assert (len(first), later) == (80, [first] * 2)


def test_a_stream_gives_the_batches_of_a_plain_loop(feeding):
    assert (
        batches(train("source=whole"))
        == [EVERYTHING[start : start + 8] for start in range(0, 96, 8)] * 2
    )


def test_no_rank_reads_what_it_throws_away(feeding, monkeypatch):
    """Beyond the first samples, by which the ranks see whether their streams are the same."""
    for source in ("hf_split", "whole"):
        monkeypatch.setenv("READS", str(reads := feeding.root / f"{source}.txt"))
        on_ranks(feeding, 2, [[f"source={source}", "valid.every=0", "optim.epochs=3", UNSAVED]])
        assert 300 <= len(reads.read_text().splitlines()) <= (316 if source == "whole" else 300)


def test_several_workers_divide_a_stream_and_their_number_is_in_the_signature(feeding, monkeypatch):
    sources, runs = ["by_rank_and_worker", "hf_split", "wds", "whole"], []
    for source in sources:
        shared = [f"source={source}", "dataset.stream_workers=2", "dataset.batch_size=16"]
        stopped = [*shared, "label=stopped", "valid.every=0"]
        runs += [[*shared, "label=unbroken", UNSAVED], [*stopped, "fault.step=9"]]
        runs += [[*stopped, "dataset.num_workers=3"]]
    find = on_ranks(feeding, 2, runs)
    for source in sources:
        unbroken = find(f"source={source}", "label=unbroken")
        assert_each_sample_counts_once(unbroken, source)
        assert updates(find(f"source={source}", "label=stopped")) == updates(unbroken), source

    monkeypatch.setenv("READS", str(reads := feeding.root / "reads.txt"))
    train(
        "source=by_rank_and_worker", "dataset.stream_workers=4", "optim.epochs=1", "valid.every=0"
    )
    assert (
        list(Counter(line.split()[1] for line in reads.read_text().splitlines()).values())
        == [25] * 4
    )


@pytest.mark.parametrize(
    "source", ["by_rank_and_worker", "hf", "wds", "seeded_by_rank", "in_place"]
)
def test_num_workers_changes_no_stream(feeding, source):
    shared = [f"source={source}", "optim.updates_per_epoch=10", "optim.epochs=3", "valid.every=0"]
    with_workers = train(*shared, "dataset.num_workers=2", "label=workers")
    assert updates(with_workers) == updates(train(*shared, UNSAVED))


def test_a_loaders_own_workers_divide_its_stream(feeding):
    assert_each_sample_counts_once(train("source=torchs_example"), "torchs_example")


def test_a_stopped_stream_goes_on_with_other_ranks_only_if_one_rank_reads_it(feeding):
    on_ranks(
        feeding, 2, [[f"source={source}", "fault.step=15"] for source in ("unseeded", "by_rank")]
    )
    assert batches(train("source=unseeded")) == batches(train("source=unseeded", "label=unbroken"))
    assert "middle of a pass on 2 ranks" in failure("source=by_rank")


def test_reading_again_can_be_turned_off(feeding):
    shared = [
        "source=whole",
        "optim.updates_per_epoch=6",
        "optim.epochs=1",
        "dataset.exact_resume=false",
    ]
    assert orchestrator.run([*shared, "fault.step=3"]).state == "cancelled"
    assert [batch[0] for batch in batches(train(*shared))] == [0, 8, 16] * 2


@pytest.mark.parametrize("kind", ["plain", "resumable"])
def test_a_checkpoint_of_format_1_goes_on_in_the_middle_of_a_stream(project, monkeypatch, kind):
    def as_format_1(progress):
        [lane] = progress.position.stream["lanes"].values()
        position = {
            "cycle": progress.position.cycle,
            "offset": progress.position.offset,
            "stream": lane["state"],
        }
        plain = {
            key: getattr(progress, key)
            for key in ("step", "epoch_step", "updates_per_epoch", "pending", "lineage")
        }
        return plain | {"position": position, "non_finite_steps": 0}

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "state_dict", as_format_1)
        assert (
            orchestrator.run([f"data.stream={kind}", "fault.action=SIGTERM", "fault.step=2"]).state
            == "cancelled"
        )
    assert (
        differences(train(f"data.stream={kind}"), train(f"data.stream={kind}", "label=unbroken"))
        == []
    )


def test_ranks_that_split_a_model_get_the_same_samples(builtin):
    builtin.write(
        "sources.py",
        """
        import torch
        from orchestrator.recipes.lm import LMSolver

        class Rows(torch.utils.data.IterableDataset):
            def __init__(self, rows):
                self.rows = rows

            def __iter__(self):
                return iter(self.rows)

        class Sourced(LMSolver):
            def build_datasets(self):
                rows = torch.randint(256, (32, 9))
                return {
                    "train": Rows(rows[self.rank :: self.world_size]),
                    "valid": torch.utils.data.DataLoader(rows[:11], 4),
                }
        """,
    )
    shared = [
        "solver._target_=sources.Sourced",
        "dataset.batch_size=32",
        "optim.epochs=2",
        "generate.every=0",
    ]
    shared += ["optim.updates_per_epoch=null", "schedule.name=constant", "num_threads=1"]
    # Torch is slow to plan each kind of operation on split tensors, so there are few.
    shared += ["optim.optimizer=sgd", "optim.lr=0.1", "optim.weight_decay=0"]
    shared += ["model.layers=1", "optim.ema.use=false"]
    split = on_ranks(builtin, 2, [[*shared, "parallel.tp=2"]])("parallel.tp=2")
    whole = train(*shared)
    assert split.step == whole.step == 2
    for stage in ("train", "valid"):
        assert split.metrics[stage]["loss"] == pytest.approx(whole.metrics[stage]["loss"], rel=1e-4)


def test_a_schedule_with_an_end_needs_a_length(feeding):
    assert "Set optim.updates_per_epoch" in failure("source=whole", "schedule.name=cosine")
    assert feeding.statuses()[0].step == 0
