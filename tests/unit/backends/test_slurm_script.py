"""What is asked of Slurm: the layout and the script."""

import re
import shlex
from pathlib import Path

import pytest

from orchestrator.backends.job_spec import JobSpec
from orchestrator.backends.slurm import submitit_internals
from orchestrator.backends.slurm.layout import NodeLayout, choose_layout
from orchestrator.backends.slurm.nodes import parse_nodes
from orchestrator.backends.slurm.script import render
from orchestrator.config.resources import Resources, seconds_of
from orchestrator.errors import UsageError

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
    assert header(script).items() >= expected.items()
    assert "requeue" not in header(script)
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


def test_submitits_private_names_are_where_they_were():
    assert submitit_internals.expand_nodes("n[08-10],m") == ["n08", "n09", "n10", "m"]
    with pytest.raises(submitit_internals.SlurmParseException):
        submitit_internals.expand_nodes("n[")
