"""Compare the planner with published training runs.

    python scripts/planner_accuracy.py models.csv runs.csv layout-sweep.csv [--fit]

Each dataset, and each model of the sweep, is predicted with constants that were fitted without it.
The sweep's picks are also scored as `orch plan` makes them. --fit prints the constants that all the
runs give, for orchestrator/planner/constants.py. The exit status is 1 if a target is missed.
"""

import argparse
import csv
import itertools
import math
import sys
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from statistics import fmean, median

from orchestrator.planner.constants import SIZES, SPEEDS, Sizes, Speeds
from orchestrator.planner.estimates import crowding, peak_memory
from orchestrator.planner.hardware import GB, Hardware
from orchestrator.planner.job import TrainingJob, ranks_of
from orchestrator.planner.models import Model
from orchestrator.planner.search import Space, rank
from orchestrator.planner.timing import time_of

# Round guesses, so that a fit owes nothing to the constants that are shipped.
GUESSED_SPEEDS = Speeds(matmul=0.9, attention=0.5, passes=5)
GUESSED_SIZES = Sizes(activation_cache=0.2, gradient_cache=0.2, overhead_gb=1)
SHARES = ("matmul", "attention")
BEFORE_FLASH_ATTENTION = ("narayanan2021", "korthikanti2022")
BEFORE_SEQUENCE_PARALLELISM = ("narayanan2021",)
FITTED_ROWS = 45
"""The times are fitted on at most this many runs of a dataset, evenly spread."""

HARDWARE = Hardware.built_in()
H100 = HARDWARE.gpus["h100-80gb"]
# Meta's H100 has slower memory and 500 W in place of 700. Power goes with the cube of the clock.
HARDWARE.gpus["h100-96gb-hbm2e-500w"] = replace(
    H100,
    memory_gb=95,
    memory_gb_per_s=2400,
    sustained_tflops=H100.sustained_tflops * (500 / 700) ** (1 / 3),
)


def read(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def number(row, key, default=0):
    return int(row.get(key) or default)


def published_model(row):
    """Return the model in a row of models.csv."""
    sizes = ["layers", "decoder_layers", "hidden", "ffn", "experts", "vocab"]
    sizes += ["heads", "kv_heads", "head_dim"]
    flags = {"gated": "gated_mlp", "tied": "tied", "qkv_bias": "qkv_bias", "qk_norm": "qk_norm"}
    flags |= {"out_bias": "linear_bias", "mlp_bias": "linear_bias"}
    return Model(
        row["model"],
        row["kind"],
        **{key: number(row, key) for key in sizes},
        **{name: row[key] == "1" for name, key in flags.items()},
        active_experts=number(row, "top_k"),
        positions=number(row, "learned_positions"),
        norm_bias=row["norm"] == "layer",
        token_types=2 if row["family"] == "bert" else 0,
        position_buckets=32 if row["family"] == "t5" else 0,
    )


@dataclass(eq=False)
class Run:
    """A published run, with its speed in tokens a second for each GPU, or None if it crashed."""

    group: str
    job: TrainingJob
    space: Space
    """What the source leaves open, the planner chooses."""
    speed: float | None
    memory_gb: float | None

    @property
    def is_of_sweep(self):
        return self.group.startswith("sweep")

    def predicted(self, speeds, sizes):
        return rank(self.job, self.space, speeds, sizes)[0]

    def speed_error(self, estimate):
        return abs(estimate.tokens_per_second_per_gpu / self.speed - 1)


def measured_speed(row, job):
    """Return a row's tokens a second for each GPU, from whichever figure its source gives."""
    if row["status"] != "ok":
        return None
    if row["tokens_per_s_per_gpu"]:
        return float(row["tokens_per_s_per_gpu"])
    if row["step_time_s"]:
        return job.tokens / float(row["step_time_s"]) / job.cluster.gpus
    # The sources count all of attention, as if there were no causal mask.
    masked_flops = 3 * job.model.depth * job.model.attention_flops(job.seq_len)
    flops = job.model.flops(job.seq_len) + masked_flops
    if row["flops_kind"] == "hardware":  # With the recomputed forward pass.
        flops *= 4 / 3
    return float(row["tflops_per_gpu"]) * 1e12 / flops


def published_space(row, is_sweep):
    """Return the values of a layout that a row gives."""
    given = {key: number(row, key) for key in ("tp", "pp", "micro_batch")}
    given["cp"] = number(row, "cp", 1)
    if is_sweep:
        given |= {"sharding": ("none", "zero1")[int(row["zero"])], "recompute": "none"}
    else:
        given["sharding"] = row["sharding"].replace("fsdp", "zero3")
        given["recompute"] = row["recompute"].partition("-")[0]
    given["interleave"] = 1 if is_sweep or "+1F1B" in row["options"] else number(row, "vp")
    return Space(**{key: [value] for key, value in given.items() if value})


def as_run(row):
    """Return the run in a row of runs.csv or of the sweep."""
    name = row["model"]
    is_sweep = "zero" in row
    group = f"sweep {name}" if is_sweep else row["dataset"]
    model = Model(
        name,
        **{key: number(row, key) for key in ("layers", "hidden", "heads", "kv_heads")},
        ffn=number(row, "ffn", 4 * number(row, "hidden")),
        gated=is_sweep or name.startswith("llama"),
        vocab=number(row, "vocab", 256_000 if name.startswith("nemotron") else 51_200),
        tied=row.get("tied") == "1" or name.startswith(("gpt", "mpt")),
    )
    gpu = "H100-80GB" if row["gpu"] == "H100" else row["gpu"]
    whole_sequences = group in BEFORE_SEQUENCE_PARALLELISM or row.get("seq_parallel") == "0"
    job = TrainingJob(
        model,
        HARDWARE.cluster(gpu, int(row["gpus"])),
        number(row, "seq_len"),
        number(row, "global_batch"),
        "fp8" if row.get("precision") == "fp8" else "bf16",
        flash_attention=group not in BEFORE_FLASH_ATTENTION,
        sequence_parallel=not whole_sequences,
    )
    memory = row.get("peak_mem") or row.get("peak_mem_gb")
    memory_gb = float(memory) if memory else None
    return Run(group, job, published_space(row, is_sweep), measured_speed(row, job), memory_gb)


def descend(constants, loss):
    """Change one constant at a time, by ever smaller factors, while that lowers the loss."""
    best = loss(constants)
    names = [field.name for field in fields(constants)]
    for factor in (1.5, 1.2, 1.08, 1.03):
        improved = True
        while improved:
            improved = False
            for name, change in itertools.product(names, (factor, 1 / factor)):
                value = getattr(constants, name) * change
                trial = replace(constants, **{name: min(1, value) if name in SHARES else value})
                trial_loss = loss(trial)
                if trial_loss < best - 1e-4:
                    constants, best, improved = trial, trial_loss, True
    return constants


def grouped(runs, key):
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def by_group(runs):
    return grouped(runs, lambda run: run.group)


def cells_of(runs):
    """Return the sweep's runs for each model and number of GPUs."""
    sweep = [run for run in runs if run.is_of_sweep]
    return grouped(sweep, lambda run: (run.group, run.job.cluster.gpus))


def case_of(run, sizes):
    """Return the job, the layout and the ranks that the planner picks for a run."""
    estimate = run.predicted(GUESSED_SPEEDS, sizes)
    return estimate.job, estimate.layout, ranks_of(estimate.job, estimate.layout)


def fit_sizes(runs):
    """Fit the constants of memory. A dataset weighs as the square root of its size."""
    groups = by_group(run for run in runs if run.memory_gb).values()
    measured = [[(run.memory_gb, case_of(run, GUESSED_SIZES)) for run in group] for group in groups]

    def group_loss(group, sizes):
        ratios = (sum(peak_memory(*case, sizes)) / GB / memory_gb for memory_gb, case in group)
        return fmean(abs(math.log(ratio)) for ratio in ratios) * len(group) ** 0.5

    return descend(GUESSED_SIZES, lambda sizes: sum(group_loss(group, sizes) for group in measured))


def fit_speeds(runs, sizes):
    """Fit the constants of time. Datasets weigh alike, and the sweep's slow trainer is left out."""

    def timed(run):
        case = case_of(run, sizes)
        seconds = run.job.tokens / run.speed / run.job.cluster.gpus
        return seconds / (1 + crowding(case[0], peak_memory(*case, sizes))), case

    def group_loss(group, speeds):
        ratios = (sum(time_of(*case, speeds)) / seconds for seconds, case in group)
        return fmean(abs(math.log(ratio)) for ratio in ratios)

    groups = by_group(run for run in runs if not run.is_of_sweep).values()
    samples = [group[:: math.ceil(len(group) / FITTED_ROWS)] for group in groups]
    measured = [list(map(timed, sample)) for sample in samples]
    return descend(
        GUESSED_SPEEDS, lambda speeds: fmean(group_loss(group, speeds) for group in measured)
    )


def fit(runs):
    """Return the speeds and the sizes that fit the runs that didn't crash."""
    finished = [run for run in runs if run.speed]
    sizes = fit_sizes(finished)
    return fit_speeds(finished, sizes), sizes


def top_three(cell, speeds, sizes):
    """Return the best measured speed of the planner's three picks, as a share of the cell's best.

    A pick that crashed counts as 0.
    """
    picks = []
    for repeats in grouped(cell, lambda run: repr(run.space)).values():
        speed = max(run.speed or 0 for run in repeats)
        estimates = rank(repeats[0].job, repeats[0].space, speeds, sizes)
        picks += [(estimate.step_seconds, speed) for estimate in estimates if estimate.fits]
    picks.sort(key=lambda pick: pick[0])
    return max(speed for _, speed in picks[:3]) / max(run.speed or 0 for run in cell)


class Table:
    """Prints results as rows of Markdown, and notes whether one misses its target."""

    def __init__(self):
        self.has_miss = False
        print("| Measure | Result | Target |\n|---|---|---|")

    def add(self, measure, result, target="", holds=True):
        print(f"| {measure} | {result} | {target}{'' if holds else ': MISSED'} |", flush=True)
        self.has_miss |= not holds


def check_counts(table, rows):
    exact = [row for row in rows if row["params_precision"] == "exact"]
    equal = sum(published_model(row).parameters == int(row["params"]) for row in exact)
    result = f"{equal} of {len(exact)}"
    table.add("Exact parameter counts that are equal", result, "all", equal == len(exact))


def check_throughput(table, group, runs, constants):
    error = median(run.speed_error(run.predicted(*constants)) for run in runs)
    measure = f"Throughput, median error: {group} ({len(runs)} runs)"
    table.add(measure, f"{error:.1%}", "15%", error <= 0.15)
    if group in BEFORE_FLASH_ATTENTION:
        features = {"flash_attention": True, "sequence_parallel": True}
        modern = [replace(run, job=replace(run.job, **features)) for run in runs]
        error = median(run.speed_error(run.predicted(*constants)) for run in modern)
        table.add("The same, if its trainer is taken for one of today", f"{error:.1%}")


def check_memory(table, runs, constants_without):
    errors = {"runs": [], "sweep": []}
    refusals = {"runs": [], "sweep": []}
    for run in runs:
        estimate = run.predicted(*constants_without[run.group])
        source = "sweep" if run.is_of_sweep else "runs"
        refusals[source].append(not estimate.fits)
        if run.memory_gb:
            errors[source].append(abs(estimate.memory_gb / run.memory_gb - 1))
    all_errors = errors["runs"] + errors["sweep"]
    error = median(all_errors)
    apart = "; ".join(f"{source} {median(values):.1%}" for source, values in errors.items())
    measure = f"Peak memory, median error ({len(all_errors):,} runs)"
    table.add(measure, f"{error:.1%} ({apart})", "10%", error <= 0.1)
    refused = fmean(refusals["runs"] + refusals["sweep"])
    apart = "; ".join(f"{name} {sum(flags)} of {len(flags):,}" for name, flags in refusals.items())
    measure = "Runs that ran but are predicted not to fit"
    table.add(measure, f"{refused:.1%} ({apart})", "under 5%", refused < 0.05)


def check_picks(table, cells, constants_without):
    shares = {key: top_three(cell, SPEEDS, SIZES) for key, cell in cells.items()}
    hits = sum(share >= 0.95 for share in shares.values())
    result = f"{hits} of {len(cells)} ({hits / len(cells):.0%})"
    measure = "Cells where the top 3 come within 5% of the best"
    table.add(measure, result, "80%", hits >= 0.8 * len(cells))
    held_out = [top_three(cell, *constants_without[group]) for (group, _), cell in cells.items()]
    hits = sum(share >= 0.95 for share in held_out)
    table.add("The same, with the cell's model left out of the fit", f"{hits} of {len(cells)}")
    for (group, gpus), share in shares.items():
        if share < 0.95:
            print(f"In the {group} on {gpus} GPUs, the top 3 reach {share:.1%} of the best.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("models", "runs", "sweep"):
        parser.add_argument(name)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()

    table = Table()
    check_counts(table, read(arguments.models))
    runs = [as_run(row) for path in (arguments.runs, arguments.sweep) for row in read(path)]
    finished = [run for run in runs if run.speed]
    constants_without = {
        group: fit([run for run in runs if run.group != group]) for group in by_group(runs)
    }
    for group, members in by_group(run for run in finished if not run.is_of_sweep).items():
        check_throughput(table, group, members, constants_without[group])
    check_memory(table, finished, constants_without)
    check_picks(table, cells_of(runs), constants_without)
    if arguments.fit:
        print(*fit(runs), sep="\n")
    return table.has_miss


if __name__ == "__main__":
    sys.exit(main())
