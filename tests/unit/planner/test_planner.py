"""`orch plan` without trials: layouts, sizing, hardware and advice."""

import codecs
import json
import math

import in_process
import pytest

from orchestrator import plan
from orchestrator.planner.catalog import find_model

LLAMA = ["--model", "llama3-8b", "--gpus", "64", "--seq-len", "8192", "--global-batch", "128"]


def said(*arguments, status=0):
    done = in_process.orch("plan", *arguments, status=status)
    return " ".join((done.stdout + done.stderr).split())


def as_json(*arguments):
    return json.loads(in_process.orch("plan", *arguments, "--json").stdout)


def only(model="llama3-8b", **options):
    """The estimate of one layout."""
    options = {
        "gpus": 16,
        "seq_len": 4096,
        "global_batch": 64,
        "sharding": "none",
        "recompute": "none",
    } | options
    [estimate] = plan(
        model, **dict.fromkeys(("tp", "pp", "cp", "ep", "interleave", "micro_batch"), 1) | options
    ).estimates
    return estimate


def test_built_in_models_have_their_published_counts():
    published = {"gpt2": 124_439_808, "llama3-8b": 8_030_261_248, "mixtral-8x7b": 46_702_792_704}
    assert {name: find_model(name).parameters for name in published} == published


def test_a_plan_ranks_valid_layouts(builtin):
    result = as_json(*LLAMA, "--all")
    assert result["parameters"] == 8_030_261_248
    fitting = [layout for layout in result["layouts"] if layout["fits"]]
    assert (
        fitting == result["layouts"][: len(fitting)] == as_json(*LLAMA, "--limit", 10**6)["layouts"]
    )
    assert [layout["step_seconds"] for layout in fitting] == sorted(
        layout["step_seconds"] for layout in fitting
    )
    assert 0 < len(fitting) < len(result["layouts"])
    for layout in result["layouts"]:
        assert layout["tp"] * layout["pp"] * layout["cp"] * layout["dp"] == 64
        assert 128 % (layout["dp"] * layout["micro_batch"]) == 8 % layout["tp"] == 0
        assert layout["pp"] * layout["interleave"] <= 32
        assert layout["ep"] == 1
        assert layout["fits"] is (layout["reason"] is None)
        assert layout["memory_gb"] == pytest.approx(sum(layout["memory"].values()), rel=0.01)
        assert layout["tokens_per_second_per_gpu"] == pytest.approx(
            128 * 8192 / 64 / layout["step_seconds"], rel=0.01
        )
    assert max(layout["memory_gb"] for layout in fitting) <= 79.6


def test_options_narrow_the_layouts(builtin):
    options = "--tp 1,2 --pp 2,4 --cp 1 --interleave 1,2 --micro-batch 1 --sharding zero1"
    options += " --recompute none,full --min-model-parallel 4 --max-model-parallel 4 --all"
    result = as_json(*LLAMA, *options.split())["layouts"]
    assert sorted(
        (layout["tp"], layout["pp"], layout["interleave"], layout["recompute"]) for layout in result
    ) == [
        (tp, 4 // tp, stages, recompute)
        for tp in (1, 2)
        for stages in (1, 2)
        for recompute in ("full", "none")
    ]


def test_overrides_hold_unless_an_option_says_otherwise(builtin):
    given = [
        "dataset.batch_size=32",
        "model.context=512",
        "parallel.tp=2",
        "fsdp.use=true",
        "parallel.recompute=full",
    ]
    result = as_json("--model", "llama3-8b", "--gpus", 8, *given, "--recompute", "none")
    assert (result["global_batch"], result["seq_len"]) == (32, 512)
    assert {
        (layout["tp"], layout["sharding"], layout["recompute"]) for layout in result["layouts"]
    } == {(2, "zero3", "none")}
    assert "an override sets model.layers" in said(
        "--model", "gpt2", "--gpus", 8, "model.layers=3", status=2
    )
    halves = as_json("dtype=float16", "--gpus", 2)["layouts"]
    assert {(layout["dp"], layout["sharding"]) for layout in halves} == {(2, "none"), (2, "zero3")}


def test_dpo_counts_pairs_and_a_reference(builtin):
    sft, dpo = (
        only(None, overrides=[f"solver={name}", "model.name=llama3-8b"]) for name in ("sft", "dpo")
    )
    assert dpo.memory.activations == 2 * sft.memory.activations
    assert 2.3 < dpo.step_seconds / sft.step_seconds < 3


def test_each_means_of_saving_memory_saves_its_part(builtin):
    whole, weights = only().memory, 8_030_261_248
    assert whole.weights + whole.gradients + whole.optimizer == pytest.approx(
        17 * weights, abs=weights + 1
    )
    zero1, zero2, zero3 = (only(sharding=f"zero{stage}").memory for stage in (1, 2, 3))
    assert (zero1.optimizer, zero1.gradients) == (
        pytest.approx(whole.optimizer / 16),
        whole.gradients,
    )
    assert zero2.gradients < zero1.gradients / 4
    assert zero3.weights < zero2.weights / 4
    assert only(tp=4).memory.weights == pytest.approx(whole.weights / 4, rel=0.01)
    assert only(cp=2).memory.activations == pytest.approx(whole.activations / 2, rel=0.01)
    assert (
        only(recompute="full").memory.activations
        < only(recompute="selective").memory.activations
        < whole.activations
    )
    assert only(mode="lora").memory.optimizer < whole.optimizer / 100
    assert only("mixtral-8x7b", ep=8).memory.weights < only("mixtral-8x7b").memory.weights / 6


def test_time_follows_the_bubble_the_links_and_recomputation(builtin):
    piped = only(pp=4)
    assert only().time.bubble == 0 < only(pp=4, interleave=2).time.bubble < piped.time.bubble
    assert only(pp=4, global_batch=16).time.bubble == pytest.approx(piped.time.bubble, rel=0.05)
    assert (
        only(tp=8, micro_batch=8).step_seconds
        < only(tp=8, micro_batch=8, gpus_per_node=4).step_seconds
    )
    assert (
        only(sharding="zero3").step_seconds
        < only(sharding="zero3", interconnect="ethernet-100").step_seconds
    )
    assert (
        1.2
        < only(sharding="zero3", recompute="full").step_seconds
        / only(sharding="zero3").step_seconds
        < 1.4
    )


def test_when_nothing_fits_the_advice_does(builtin):
    asked = ["--model", "llama3-70b", "--seq-len", 4096, "--global-batch", 64]
    assert as_json(*asked, "--gpus", 8)["layouts"] == []
    told = said(*asked, "--gpus", 8)
    assert "Nothing fits" in told
    assert "--mode lora" in told
    assert as_json(*asked, "--gpus", 8, "--mode", "lora")["layouts"]
    enough = int(told.partition("--gpus ")[2].split()[0].rstrip(",:"))
    assert as_json(*asked, "--gpus", enough)["layouts"]


def test_days_give_a_model_and_a_model_gives_days(builtin):
    narrow = ["--gpus", 64, "--pp", 1, "--cp", 1]
    found = as_json("--days", 7, "--tokens", "300B", *narrow)
    assert 5 < found["days"] <= 7
    assert 0.3 < 6 * found["parameters"] * 300e9 / (found["days"] * 86400 * 64 * 989e12) < 0.6
    known = as_json(*LLAMA, "--tokens", "1T", "--pp", 1, "--cp", 1)
    steps = math.ceil(1e12 / (128 * 8192))
    assert known["days"] == pytest.approx(
        steps * known["layouts"][0]["step_seconds"] / 86400, rel=0.01
    )
    assert known["gpu_hours"] == pytest.approx(known["days"] * 24 * 64, rel=0.01)


HARDWARE = """# Café cluster
[{0}gpus.l40s]
memory_gb = 45
tflops = 362
memory_gb_per_s = 864
between = "slow"

[{0}interconnects]
slow = {{ gb_per_s = 1 }}
"""


def test_users_add_gpus_and_interconnects(builtin):
    saved = codecs.BOM_UTF8 + HARDWARE.format("").replace("\n", "\r\n").encode()
    (builtin.root / "mine.toml").write_bytes(saved)
    added = only(gpu="l40s", hardware="mine.toml", tp=4, sharding="zero1")
    assert (
        added.step_seconds
        > only(
            gpu="l40s", hardware="mine.toml", tp=4, sharding="zero1", interconnect="ib-ndr"
        ).step_seconds
    )
    assert (added.fits, only(gpu="l40s", hardware="mine.toml", tp=2).fits) == (True, False)
    builtin.write("pyproject.toml", HARDWARE.format("tool.orch."))
    assert only(gpu="l40s", tp=4, sharding="zero1").step_seconds == added.step_seconds


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--model lama3-8b --gpus 8", "llama3-8b"),
        ("--model llama3-8b", "The number of GPUs is missing"),
        ("--model llama3-8b --gpus 0", "--gpus"),
        ("--model llama3-8b --gpus 8 --gpu v100", "a100-40gb"),
        ("--model llama3-8b --gpus 8 --tp 1,two", "'two'"),
        ("--model llama3-8b --gpus 6 --tp 4", "No layout is possible"),
        ("--model llama3-8b --gpus 8 --ep 2", "No layout is possible"),
        ("--model llama3-8b --gpus 8 --sharding zero4", "zero3"),
        ("--model llama3-8b --gpus 8 --gpu a100-80gb --precision fp8", "fp8"),
        ("--model llama3-8b --gpus 8 --tokens lots", "'lots'"),
        ("--model llama3-8b --gpus 8 --steps 3", "--steps is for --write-grid"),
        ("--model missing.json --gpus 8", "There is no file missing.json"),
        ("--model broken.json --gpus 8", "broken.json is not valid JSON"),
        ("--model odd.json --gpus 8", "hidden_size='big'"),
        ("--model llama3-8b --gpus 8 --hardware broken.json", "broken.json"),
        ("--days 0.0001 --gpus 1 --tokens 1T", "Give more days or GPUs"),
        ("--results trials --gpus 8", "--gpus makes a plan"),
        ("--gpus 2 --write-grid ../up", "can't name a grid"),
    ],
)
def test_bad_input_is_named(builtin, arguments, words):
    builtin.write("broken.json", '{"model_type": ')
    builtin.write("odd.json", json.dumps({"model_type": "llama", "hidden_size": "big"}))
    assert words in said(*arguments.split(), status=2)
