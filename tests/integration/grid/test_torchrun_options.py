"""torchrun's options, as orch knows them without importing torch."""

import pytest

from orchestrator.errors import UsageError
from orchestrator.grid import torchrun_options


def test_torchruns_options_are_all_known():
    import torch
    from torch.distributed.run import get_args_parser

    # These say how to start the script, which is orch's own worker, or start nothing.
    left_out = {"help", "module", "no_python", "run_path", "print_completion"}
    actions = [
        action
        for action in get_args_parser()._actions
        if action.option_strings and action.dest not in left_out
    ]
    for action in actions:
        for spelling in action.option_strings:
            value = [] if action.nargs == 0 else ["1"]
            overrides, options = torchrun_options.split_arguments([spelling, *value, "x=1"])
            assert overrides == ["x=1"]
            assert options.keys() <= set(action.option_strings)
    too_new = set() if torch.__version__ >= "2.14" else {"--log-line-prefix-template"}
    assert len(actions) == len(set(torchrun_options.NAMES) - too_new)


def test_torchruns_options_give_the_number_of_ranks():
    def complete(line):
        return torchrun_options.complete(torchrun_options.split_arguments(line.split())[1])

    assert complete("") == (["--nproc-per-node=2"], 2, None)
    arguments, ranks, meeting = complete("--nnodes 2:4 --ddp_workers=3 --rdzv_endpoint host:1")
    assert ranks == 6
    assert "host:1" in meeting
    assert "--rdzv-backend=c10d" in arguments
    for line in (
        "--nnodes 2",
        "--nnodes 3:2 --rdzv-endpoint h",
        "--nproc-per-node 0",
        "--max-restarts x",
        "--role",
    ):
        with pytest.raises(UsageError, match=line.split()[0]):
            complete(line)
