"""The readers of batch scripts, which turn directives such as `#SBATCH` into attributes."""
