"""The Slurm back end: a submission is one `sbatch` script, for one job or a job array."""
