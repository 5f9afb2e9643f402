"""The adapters for Slurm, PBS, LSF, Grid Engine and HTCondor."""
