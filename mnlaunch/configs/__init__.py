"""accelerate, DeepSpeed and sbatch files: writing ours, reading other people's."""
