"""Hold the planner against published runs.

    python scripts/planner_accuracy.py models.csv runs.csv layout-sweep.csv [--fit]

Each dataset, and each model of the sweep, is predicted with constants that were fitted without it. The sweep's picks
are also scored as `orch plan` makes them. --fit prints the constants that all of them give,
for orchestrator/planner/constants.py. The exit status is 1 if a target is missed.
"""

import argparse
import csv
import math
import sys
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from statistics import fmean, median

from orchestrator.planner.constants import SIZES, SPEEDS, Sizes, Speeds
from orchestrator.planner.estimates import crowding, peak_memory
from orchestrator.planner.hardware import GB, Hardware
from orchestrator.planner.job import Job, ranks_of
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
"""At most this many of a dataset, evenly spread."""

HARDWARE = Hardware.built_in()
# Meta's H100 has slower memory and 500 W in place of 700. Power goes with the cube of the clock.
HARDWARE.gpus["h100-96gb-hbm2e-500w"] = replace(
    H100 := HARDWARE.gpus["h100-80gb"],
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
    sizes = (
        "layers",
        "decoder_layers",
        "hidden",
        "heads",
        "kv_heads",
        "head_dim",
        "ffn",
        "experts",
        "vocab",
    )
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
        token_types=2 * (row["family"] == "bert"),
        position_buckets=32 * (row["family"] == "t5"),
    )


@dataclass(eq=False)
class Run:
    group: str
    job: Job
    space: Space
    """What the source leaves open, the planner chooses."""
    speed: float | None
    memory_gb: float | None

    def predicted(self, speeds, sizes):
        return rank(self.job, self.space, speeds, sizes)[0]


def measured_speed(row, job):
    """In tokens a second for each GPU. The sources' FLOPs count all of attention, as if there were no causal mask."""
    if row["status"] != "ok":
        return None
    if row["tokens_per_s_per_gpu"]:
        return float(row["tokens_per_s_per_gpu"])
    if row["step_time_s"]:
        return job.tokens / float(row["step_time_s"]) / job.cluster.gpus
    flops = job.model.flops(job.seq_len) + 3 * job.model.depth * job.model.attention_flops(
        job.seq_len
    )
    return (
        float(row["tflops_per_gpu"])
        * 1e12
        / (flops * (4 / 3 if row["flops_kind"] == "hardware" else 1))
    )


def as_run(row):
    name, hidden, is_sweep = row["model"], number(row, "hidden"), "zero" in row
    group = f"sweep {name}" if is_sweep else row["dataset"]
    model = Model(
        name,
        **{key: number(row, key) for key in ("layers", "hidden", "heads", "kv_heads")},
        ffn=number(row, "ffn", 4 * hidden),
        gated=is_sweep or name.startswith("llama"),
        vocab=number(row, "vocab", 256_000 if name.startswith("nemotron") else 51_200),
        tied=row.get("tied") == "1" or name.startswith(("gpt", "mpt")),
    )
    job = Job(
        model,
        HARDWARE.cluster(
            row["gpu"].replace("H100", "H100-80GB") if row["gpu"] == "H100" else row["gpu"],
            int(row["gpus"]),
        ),
        number(row, "seq_len"),
        number(row, "global_batch"),
        "fp8" if row.get("precision") == "fp8" else "bf16",
        flash_attention=group not in BEFORE_FLASH_ATTENTION,
        sequence_parallel=group not in BEFORE_SEQUENCE_PARALLELISM
        and row.get("seq_parallel") != "0",
    )
    sharding = (
        ("none", "zero1")[int(row["zero"])]
        if is_sweep
        else row["sharding"].replace("fsdp", "zero3")
    )
    recompute = "none" if is_sweep else row["recompute"].partition("-")[0]
    interleave = 1 if is_sweep or "+1F1B" in row["options"] else number(row, "vp")
    given = {key: number(row, key) for key in ("tp", "pp", "micro_batch")} | {
        "cp": number(row, "cp", 1)
    }
    given |= {"interleave": interleave, "sharding": sharding, "recompute": recompute}
    memory = row.get("peak_mem") or row.get("peak_mem_gb")
    space = Space(**{key: [value] for key, value in given.items() if value})
    return Run(group, job, space, measured_speed(row, job), float(memory) if memory else None)


def descend(constants, loss):
    """Change one constant at a time, by ever smaller factors, while that helps."""
    best = loss(constants)
    for factor in (1.5, 1.2, 1.08, 1.03):
        improved = True
        while improved:
            improved = False
            for name, change in (
                (one.name, change) for one in fields(constants) for change in (factor, 1 / factor)
            ):
                value = getattr(constants, name) * change
                trial = replace(constants, **{name: min(1, value) if name in SHARES else value})
                if (found := loss(trial)) < best - 1e-4:
                    constants, best, improved = trial, found, True
    return constants


def grouped(runs, key):
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def cells_of(runs):
    return grouped(
        (run for run in runs if run.group.startswith("sweep")),
        lambda run: (run.group, run.job.cluster.gpus),
    )


def fit(runs):
    """Datasets weigh alike. The sweep's trainer is slower than the rest, so only its memory counts."""
    ran = [run for run in runs if run.speed]

    def prepared(some, sizes=GUESSED_SIZES):
        chosen = [run.predicted(GUESSED_SPEEDS, sizes) for run in some]
        return [
            (run, one.job, one.layout, ranks_of(one.job, one.layout))
            for run, one in zip(some, chosen, strict=True)
        ]

    weighed = [
        prepared(group)
        for group in grouped((run for run in ran if run.memory_gb), lambda run: run.group).values()
    ]

    def memory_loss(sizes):
        return sum(
            fmean(
                abs(math.log(sum(peak_memory(*case, sizes)) / GB / run.memory_gb))
                for run, *case in group
            )
            * len(group) ** 0.5
            for group in weighed
        )

    sizes = descend(GUESSED_SIZES, memory_loss)
    datasets = grouped(
        (run for run in ran if not run.group.startswith("sweep")), lambda run: run.group
    ).values()

    def with_seconds(some):
        """What each took, less what the planner adds for a full GPU."""
        return [
            (
                run.job.tokens
                / run.speed
                / run.job.cluster.gpus
                / (1 + crowding(case[0], peak_memory(*case, sizes))),
                *case,
            )
            for run, *case in prepared(some, sizes)
        ]

    timed = [with_seconds(group[:: -(-len(group) // FITTED_ROWS)]) for group in datasets]

    def time_loss(speeds):
        return fmean(
            fmean(abs(math.log(sum(time_of(*case, speeds)) / took)) for took, *case in one)
            for one in timed
        )

    return descend(GUESSED_SPEEDS, time_loss), sizes


def top_three(cell, speeds, sizes):
    """The best measured speed of the three picks, as a share of the cell's best. A pick that crashed counts as 0."""
    layouts = grouped(cell, lambda run: repr(run.space)).values()
    measured = [(group[0], max(run.speed or 0 for run in group)) for group in layouts]
    picks = []
    for run, speed in measured:
        picks += [
            (found.step_seconds, speed)
            for found in rank(run.job, run.space, speeds, sizes)
            if found.fits
        ]
    return max(speed for _, speed in sorted(picks, key=lambda pick: pick[0])[:3]) / max(
        one for _, one in measured
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for table in ("models", "runs", "sweep"):
        parser.add_argument(table)
    parser.add_argument("--fit", action="store_true")
    arguments, missed = parser.parse_args(), []

    def tell(measure, result, target="", holds=True):
        print(f"| {measure} | {result} | {target}{'' if holds else ': MISSED'} |", flush=True)
        missed.extend([measure] * (not holds))

    print("| Measure | Result | Target |\n|---|---|---|")
    exact = [row for row in read(arguments.models) if row["params_precision"] == "exact"]
    equal = sum(published_model(row).parameters == int(row["params"]) for row in exact)
    tell(
        "Exact parameter counts that are equal",
        f"{equal} of {len(exact)}",
        "all",
        equal == len(exact),
    )

    runs = [as_run(row) for path in (arguments.runs, arguments.sweep) for row in read(path)]
    memory, unfit, left_out = defaultdict(list), defaultdict(list), []
    for group, own in grouped(runs, lambda run: run.group).items():
        constants = fit([run for run in runs if run.group != group])
        pairs = [(run, run.predicted(*constants)) for run in own if run.speed]
        table = "sweep" if group.startswith("sweep") else "runs"
        memory[table] += [
            abs(one.memory_gb / run.memory_gb - 1) for run, one in pairs if run.memory_gb
        ]
        unfit[table] += [not one.fits for _, one in pairs]
        left_out += [top_three(cell, *constants) for cell in cells_of(own).values()]
        if table == "runs":
            error = median(abs(one.tokens_per_second_per_gpu / run.speed - 1) for run, one in pairs)
            tell(
                f"Throughput, median error: {group} ({len(pairs)} runs)",
                f"{error:.1%}",
                "15%",
                error <= 0.15,
            )
        if group in BEFORE_FLASH_ATTENTION:
            modern = [
                replace(run, job=replace(run.job, flash_attention=True, sequence_parallel=True))
                for run in own
            ]
            error = median(
                abs(run.predicted(*constants).tokens_per_second_per_gpu / run.speed - 1)
                for run in modern
            )
            tell("The same, if its trainer is taken for one of today", f"{error:.1%}")
    errors, refused = memory["runs"] + memory["sweep"], unfit["runs"] + unfit["sweep"]
    apart = "; ".join(f"{table} {median(found):.1%}" for table, found in memory.items())
    tell(
        f"Peak memory, median error ({len(errors):,} runs)",
        f"{median(errors):.1%} ({apart})",
        "10%",
        median(errors) <= 0.1,
    )
    apart = "; ".join(f"{table} {sum(found)} of {len(found):,}" for table, found in unfit.items())
    tell(
        "Runs that ran but are predicted not to fit",
        f"{fmean(refused):.1%} ({apart})",
        "under 5%",
        fmean(refused) < 0.05,
    )
    shares = {key: top_three(cell, SPEEDS, SIZES) for key, cell in cells_of(runs).items()}
    hits = sum(share >= 0.95 for share in shares.values())
    result = f"{hits} of {len(shares)} ({hits / len(shares):.0%})"
    tell(
        "Cells where the top 3 come within 5% of the best", result, "80%", hits >= 0.8 * len(shares)
    )
    tell(
        "The same, with the cell's model left out of the fit",
        f"{sum(one >= 0.95 for one in left_out)} of {len(shares)}",
    )
    for (group, gpus), share in shares.items():
        if share < 0.95:
            print(f"In the {group} on {gpus} GPUs, the top 3 reach {share:.1%} of the best.")
    if arguments.fit:
        print(*fit(runs), sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
