"""The private names of submitit that orch uses, in one place.

Its executors pickle a function and move the pickle into place after `sbatch` returns, which a killed launcher
leaves half done. orch has submitit render the script, and keeps what the job needs in JSON beforehand.
"""

from submitit.slurm.slurm import SlurmParseException
from submitit.slurm.slurm import _make_sbatch_string as render_script
from submitit.slurm.slurm import _parse_node_list as expand_nodes

__all__ = ["SlurmParseException", "expand_nodes", "render_script"]
