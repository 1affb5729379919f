"""What is asked of Slurm: the layout, the script and cluster profiles. And the private names that orch leans on."""

import os
import re
import shlex
from pathlib import Path

import pytest
from in_process import orch
from support import shell, wait_for

import orchestrator
from orchestrator.backends.job_spec import JobSpec
from orchestrator.backends.registry import choose_backend
from orchestrator.backends.slurm import submitit_internals
from orchestrator.backends.slurm.layout import NodeLayout, choose_layout
from orchestrator.backends.slurm.nodes import parse_nodes
from orchestrator.backends.slurm.script import render
from orchestrator.config.resources import Resources, seconds_of
from orchestrator.errors import BackendError, UsageError
from orchestrator.grid import torchrun_options
from orchestrator.project.clusters import resolve_resources
from orchestrator.project.discovery import find_project
from orchestrator.project.paths import data_path, locate_sources

NODES = parse_nodes(
    """\
a1|gpu*|gpu:a100:8(S:0-1)|ib,big
a2|gpu*|gpu:a100:8(S:0,1),shard:16|ib,big
v1|gpu*|gpu:v100:4|ib
v2|gpu*|gpu:v100:2(S:0),gpu:t4:2(S:1)|eth
v2|old|gpu:v100:2(S:0),gpu:t4:2(S:1)|eth
p1|plain|gpu:4|(null)
c1|cpu|(null)|(null)
c2|cpu|(null)|(null)"""
)


@pytest.mark.parametrize(
    ("asked", "layout"),
    [
        ({"gpus": 1}, (1, 1, 1)),
        ({"gpus": 8}, (1, 8, 8)),
        ({"gpus": 12}, (2, 6, 6)),
        ({"gpus": 9}, (3, 3, 3)),
        ({"gpus": 16, "one_task_per_node": True}, (2, 1, 8)),
        ({"gpus": 8, "nodes": 4}, (4, 2, 2)),
        ({"gpus": 8, "exclude": "a[1-2]"}, (2, 4, 4)),
        ({"gpus": 8, "exclude": ["a1"], "nodelist": "a1,v[1,2]"}, (2, 4, 4)),
        ({"gpus": 4, "gpu_type": "v100"}, (1, 4, 4)),
        ({"gpus": 12, "constraint": "ib&big|eth"}, (2, 6, 6)),
        ({"gpus": 4, "constraint": "[ib*1&eth*1]"}, (1, 4, 4)),
        ({"gpus": 8, "partition": "plain,gpu"}, (1, 8, 8)),
        ({"gpus": 0, "partition": "cpu"}, (1, 1, 0)),
        ({"gpus": 0, "partition": "cpu", "nodes": 2, "tasks_per_node": 3}, (2, 3, 0)),
    ],
)
def test_the_layout_follows_the_nodes(asked, layout):
    assert choose_layout(Resources(**asked), NODES) == NodeLayout(*layout)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"gpus": 11}, "2 nodes with 8 GPUs, 2 nodes with 4 GPUs"),
        ({"gpus": 3, "nodes": 2}, "slurm.nodes=2"),
        ({"gpus": 6, "gpu_type": "v100"}, "after slurm.gpu_type"),
        ({"gpus": 8, "constraint": "eth"}, "1 node with 4 GPUs"),
        ({"gpus": 8, "partition": "old,plain"}, "partition plain has 1 node"),
        ({"gpus": 1, "partition": "cpu"}, "slurm.gpus=0"),
        ({"gpus": 0, "partition": "cpu", "nodes": 2, "exclude": "c1"}, "needs 2 nodes"),
        ({"partition": "gpu,gpus"}, "Did you mean 'gpu'"),
        ({"gpu_type": "a10"}, "Did you mean 'a100'"),
        ({"constraint": "ib&bigg"}, "Did you mean 'big'"),
        ({"nodelist": "a11"}, "Did you mean 'a1'"),
        ({"exclude": "a[1-"}, "not a list of nodes"),
        ({"exclude": "a[1-999999999999]"}, "more than 200,000 nodes"),
        ({"exclude": "a[1-999]b[1-999]c[1-999]"}, "more than 200,000 nodes"),
    ],
)
def test_a_layout_that_cannot_be_had_says_why(asked, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        choose_layout(Resources(**asked), NODES)


def script_of(size=1, folder="/xps/token", project="/project", **asked):
    resources = Resources(**asked)
    return render(
        JobSpec("token", "name", Path(folder), Path(project), resources, size),
        choose_layout(resources, NODES),
    )


def header(script):
    lines = [shlex.split(line)[1:] for line in script.splitlines() if line.startswith("#SBATCH")]
    return {name[2:]: value for [option] in lines for name, _, value in [option.partition("=")]}


def test_the_script_holds_only_what_was_asked_for():
    assert header(script_of(gpus=0)) == {
        "chdir": "/project",
        "job-name": "name:token",
        "nodes": "1",
        "ntasks-per-node": "1",
        "open-mode": "append",
        "output": "/xps/token/0.log",
        "requeue": "",
        "signal": "USR2@120",
    }


def test_every_setting_reaches_the_script():
    texts = {
        "partition": "gpu",
        "account": "lab",
        "qos": "high",
        "constraint": "ib",
        "comment": "a b",
        "time": "4:00",
    }
    script = script_of(
        3,
        gpus=16,
        gpu_type="a100",
        cpus_per_gpu=5,
        mem_per_gpu=1.5,
        exclude=["v1", "v2"],
        array_parallelism=2,
        **texts,
    )
    derived = {
        "nodes": "2",
        "ntasks-per-node": "8",
        "gres": "gpu:a100:8",
        "cpus-per-task": "5",
        "mem": "12288M",
    }
    derived |= {
        "exclude": "v1,v2",
        "array": "0-2%2",
        "output": "/xps/token/%a.log",
        "signal": "USR2@60",
    }
    assert header(script).items() >= (texts | derived).items()
    assert re.search(r"^srun .*--cpus-per-task=5 ", script, re.MULTILINE)
    assert header(script_of(gpus=4, cpus_per_gpu=2, one_task_per_node=True))["cpus-per-task"] == "8"


def test_options_pass_through_to_sbatch_and_srun():
    extra = {
        "mail_type": ("END", "FAIL"),
        "--exclusive": True,
        "nice": 0,
        "requeue": False,
        "job_name": "mine",
    }
    script = script_of(
        additional_parameters=extra, srun_args=["--export=ALL,A=b c"], setup=["module load x"]
    )
    expected = {"mail-type": "END,FAIL", "exclusive": "", "nice": "0", "job-name": "mine:token"}
    assert header(script).items() >= expected.items() and "requeue" not in header(script)
    command = script.splitlines()[-1]
    assert "--export=ALL,A=b c" in shlex.split(command)
    assert script.rindex("#SBATCH") < script.index("\nmodule load x\n") < script.index(command)


@pytest.mark.parametrize(
    "name", ["array", "out", "o", "wrap", "cluster", "a b", "nice\n#SBATCH --hold"]
)
def test_options_that_would_break_the_job_are_refused(name):
    with pytest.raises(UsageError, match="additional_parameters"):
        script_of(additional_parameters={name: "1"})


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(5, 300), ("5:30", 330), ("1:00:00", 3600), ("1-2", 93600), ("1-0:1", 86460)],
)
def test_durations_read_as_in_slurm(text, seconds):
    assert seconds_of(text) == seconds


AWKWARD = 'it\'s "q" # 100%j $(touch made) `touch made` ;é'


@pytest.mark.parametrize(
    "text", [AWKWARD, "a\ntouch made", "a\r\n#SBATCH --hold", "ends with \\", "\x00\x1b"]
)
def test_text_never_adds_a_line_or_an_option(text):
    def script(text):
        return script_of(comment=text, account=text, additional_parameters={"mail-user": text})

    assert header(script(text)).keys() == header(script("x")).keys()
    assert len(script(text).splitlines()) == len(script("x").splitlines())


@pytest.mark.parametrize("path", ["/a\nb", "/a\\b"])
@pytest.mark.parametrize("which", ["folder", "project"])
def test_a_path_that_slurm_would_change_is_refused(which, path):
    with pytest.raises(UsageError, match="can't use the path"):
        script_of(**{which: path})


@pytest.mark.parametrize(
    ("comment", "shown"),
    [(f"{AWKWARD} C:\\dir\\", f"{AWKWARD} C:\\dir\\"), ("a\n#SBATCH -t 1", r"a\n#SBATCH -t 1")],
)
def test_awkward_text_reaches_slurm_intact(plain, slurm, comment, shown):
    [status] = orchestrator.launch(
        slurm={"comment": comment, "additional_parameters": {"hold": True}}
    )
    try:
        job = shell("scontrol", "show", "job", status.job_id)
    finally:
        shell("scancel", status.job_id)
    assert re.search(r"Comment=(.*)", job)[1].rstrip() == shown
    assert "JobHeldUser" in job and "TimeLimit=UNLIMITED" in job and "WCKey" not in job


def test_a_job_runs_in_a_folder_with_an_awkward_name(slurm, tmp_path):
    root = tmp_path / AWKWARD
    root.mkdir()
    # In place of Python, a command that prints where it is and what it was given.
    resources = Resources(gpus=0, time=1, python="""bash -c 'pwd; printf "%s\\n" "$@" end' orch""")
    script = tmp_path / "job.sbatch"
    script.write_text(
        render(JobSpec("token", "name", root, root, resources, 1), NodeLayout(1, 1, 0))
    )
    job_id = shell("sbatch", "--parsable", str(script))
    try:
        log = root / "0.log"
        wait_for(lambda: log.exists() and log.read_text().endswith("end\n"), 60)
    finally:
        shell("scancel", "--quiet", job_id)
    assert log.read_text().splitlines().count(str(root)) == 2
    assert list(tmp_path.rglob("made")) == []


PROFILES = """
    [tool.orch]
    main = "plain:main"

    [tool.orch.clusters.sandbox]
    dir = "$TEST_SCRATCH/xps"
    partition = "quick"
    partitions = { quick = "dev", cheap = "scavenge" }
    account = "lab"
    setup = ["module load site"]
    exclude = "node1"
    paths = { "/data" = "/mnt/data", "/data/big" = "$TEST_SCRATCH/big" }
    slurm = { time = 7 }

    [tool.orch.clusters.other]
    dir = "elsewhere"
    account = "guest"
    backend = "local"
"""


@pytest.fixture
def profiles(plain, monkeypatch, tmp_path):
    plain.write("pyproject.toml", PROFILES)
    monkeypatch.setenv("TEST_SCRATCH", str(tmp_path / "scratch"))
    return plain


def test_slurms_cluster_name_selects_the_profile(profiles, slurm, tmp_path):
    profiles.grid(
        "g",
        "launcher(x=1)\nlauncher.slurm(partition='cheap', exclude='node2', setup=['mine'])(x=2)",
    )
    outcome = orchestrator.run_grid("g", dry_run=True, silent=True)
    first, second = outcome.requests
    assert (
        header(first).items()
        >= {"partition": "dev", "account": "lab", "exclude": "node1", "time": "7"}.items()
    )
    assert header(second).items() >= {"partition": "scavenge", "exclude": "node1,node2"}.items()
    assert "\nmodule load site\nmine\n" in second
    assert outcome[0].folder.is_relative_to(tmp_path / "scratch/xps")
    assert orch("grid", "g", "--script").stdout.count("#!/bin/bash") == 2


def test_orch_cluster_selects_a_profile_and_orch_dir_wins(profiles, monkeypatch, tmp_path):
    monkeypatch.delenv("ORCH_BACKEND")
    monkeypatch.setenv("ORCH_CLUSTER", "other")
    project = find_project()
    assert (project.store.folder, choose_backend(project)[0]) == (
        profiles.root / "elsewhere",
        "local",
    )
    assert (
        resolve_resources({"account": "default"}, project.profile, {}, project.root).account
        == "guest"
    )
    monkeypatch.setenv("ORCH_DIR", str(tmp_path / "mine"))
    assert find_project().store.folder == tmp_path / "mine"
    monkeypatch.setenv("ORCH_CLUSTER", "othre")
    assert "Did you mean 'other'" in orch("launch", "--dry-run", status=2).stderr


def test_the_users_file_adds_to_the_projects_profile(profiles, monkeypatch, tmp_path):
    monkeypatch.setenv("ORCH_CLUSTER", "sandbox")
    file = tmp_path / "user-config/orch/clusters.toml"
    file.parent.mkdir(parents=True)
    file.write_text('[Sandbox]\naccount = "me"\npartitions = { quick = "urgent" }\n')
    profile = find_project().profile
    assert (profile.account, profile.setup) == ("me", ["module load site"])
    assert profile.partitions == {"quick": "urgent", "cheap": "scavenge"}
    for text, words in [
        ("acount = 'me'", "Did you mean 'account'"),
        ("slurm.tme = 1", "clusters.sandbox.slurm.tme"),
    ]:
        file.write_text(f"[sandbox]\n{text}\n")
        assert words in orch("status", status=2).stderr


def test_data_paths_are_mapped_for_the_site(profiles, monkeypatch, tmp_path):
    monkeypatch.setenv("ORCH_CLUSTER", "sandbox")
    root, paths = profiles.root, find_project().profile.paths
    assert data_path("/data/big/a", root, paths) == tmp_path / "scratch/big/a"
    sources = {
        "train": ["/data/a", "/database/a", "config/a"],
        "valid": "s3://data/a",
        "name": "wikitext",
    }
    assert locate_sources(sources, root, paths) == sources | {
        "train": ["/mnt/data/a", "/database/a", f"{root}/config/a"]
    }


@pytest.mark.parametrize("conf", ["ClusterName=down\n", ""])
@pytest.mark.parametrize("with_profiles", [False, True])
def test_a_cluster_that_does_not_answer_is_an_error(
    plain, monkeypatch, tmp_path, conf, with_profiles
):
    if with_profiles:
        plain.write("pyproject.toml", PROFILES)
    for name in ("sbatch", "sinfo", "scontrol", "squeue", "sacct"):
        plain.write(
            f"bin/{name}", "#!/bin/sh\necho Unable to contact slurm controller >&2\nexit 1\n"
        ).chmod(0o755)
    monkeypatch.setenv("PATH", f"{plain.root / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_CONF", str(plain.write("slurm.conf", conf)))
    monkeypatch.delenv("ORCH_BACKEND")
    with pytest.raises(BackendError, match="scontrol ping"):
        orchestrator.launch(["x=1"])
    assert "Unable to contact" in orch("launch", "x=1", status=1).stderr
    assert not (plain.root / "outputs").exists()


def test_submitits_private_names_are_where_they_were():
    assert submitit_internals.expand_nodes("n[08-10],m") == ["n08", "n09", "n10", "m"]
    with pytest.raises(submitit_internals.SlurmParseException):
        submitit_internals.expand_nodes("n[")


def test_hydras_private_names_are_where_they_were(plain):
    import hydra

    from orchestrator.config import hydra_files

    plain.write("config/outer/inner/moved.yaml", "\ufeff# @package there\nkey: 1\n")
    plain.write("config/outer/inner/deep.yaml", "key: " + "[" * 40 + "]" * 40)
    original = hydra_files.file_source().load_config
    with hydra.initialize_config_dir(str(plain.root), version_base="1.3"):
        theirs = hydra_files.GlobalHydra.instance().hydra
        with (
            hydra_files.careful_reading(),
            hydra.initialize_config_dir(str(plain.root / "config"), version_base="1.3"),
        ):
            groups = hydra_files.GlobalHydra.instance().hydra.list_all_config_groups()
            assert "outer/inner" in groups and sorted(hydra_files.config_groups()) == sorted(groups)
            assert hydra.compose("config", ["+outer/inner=moved"]).there.key == 1
            with pytest.raises(UsageError, match="levels deep"):
                hydra.compose("config", ["+outer/inner=deep"])
        assert hydra_files.GlobalHydra.instance().hydra is theirs
    assert hydra_files.file_source().load_config is original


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
            assert overrides == ["x=1"] and options.keys() <= set(action.option_strings)
    too_new = set() if torch.__version__ >= "2.14" else {"--log-line-prefix-template"}
    assert len(actions) == len(set(torchrun_options.NAMES) - too_new)


def test_torchruns_options_give_the_number_of_ranks():
    def complete(line):
        return torchrun_options.complete(torchrun_options.split_arguments(line.split())[1])

    assert complete("") == (["--nproc-per-node=2"], 2, None)
    arguments, ranks, meeting = complete("--nnodes 2:4 --ddp_workers=3 --rdzv_endpoint host:1")
    assert ranks == 6 and "host:1" in meeting and "--rdzv-backend=c10d" in arguments
    for line in (
        "--nnodes 2",
        "--nnodes 3:2 --rdzv-endpoint h",
        "--nproc-per-node 0",
        "--max-restarts x",
        "--role",
    ):
        with pytest.raises(UsageError, match=line.split()[0]):
            complete(line)
