"""Commands on Slurm: a preemption on two nodes, and torchrun's ranks."""

from support import endings, launch, shell, wait_for, wait_until_ended

import orchestrator


def test_a_preempted_command_saves_on_every_node_and_goes_on(lone_slurm, builtin):
    builtin.write(
        "job.sh",
        """
        checkpoint=$1/checkpoint$NODE_RANK
        [ -e "$checkpoint" ] && exit
        trap 'trap "" TERM; sleep $NODE_RANK; echo $RANK $WORLD_SIZE > "$checkpoint"; exit 0' TERM
        touch "$1/started$NODE_RANK"
        while :; do sleep 0.2 & wait; done
        """,
    )
    status = launch("orch.command=sh job.sh {folder}", gpus=2, nodes=2, partition="scavenge")
    wait_for(lambda: all((status.folder / f"started{node}").exists() for node in "01"))
    builtin.write("job.sh", "exit 1")
    node = orchestrator.info(status.sig).attempt.heartbeat().hosts[1]
    urgent = "--partition=urgent --gres=gpu:2 --output=/dev/null --wrap=true"
    shell("sbatch", f"--nodelist={node}", *urgent.split())
    status = wait_until_ended(status)
    assert endings(status) == [("requeued", "preempted"), ("completed", None)]
    assert [(status.folder / f"checkpoint{node}").read_text() for node in "01"] == [
        "0 2\n",
        "1 2\n",
    ]


def test_torchrun_starts_a_rank_for_each_gpu_with_no_option(slurm, builtin):
    builtin.write(
        "train.py",
        """
        import os, sys, torch

        torch.distributed.init_process_group("gloo")
        total = torch.ones(1)
        torch.distributed.all_reduce(total)
        with open(f"{sys.argv[1]}/ranks", "a") as file:
            gpus = os.environ["SLURM_GPUS_ON_NODE"]
            print(os.environ["LOCAL_RANK"], total.item(), gpus, file=file)
        torch.distributed.destroy_process_group()
        """,
    )
    status = wait_until_ended(launch("orch.command=torchrun train.py {folder}", gpus=2))
    assert status.state == "completed", status.exit_record
    assert sorted((status.folder / "ranks").read_text().splitlines()) == ["0 2.0 2", "1 2.0 2"]


def test_an_srun_in_a_script_does_not_wait_for_the_jobs_own_step(slurm, builtin):
    builtin.write("job.sh", 'srun -u touch "$1/ran"\nsrun --ntasks=4 true')
    status = wait_until_ended(launch("orch.command=sh job.sh {folder}"))
    assert (status.folder / "ran").exists()
    assert "srun --ntasks=4 can't be applied" in status.message
