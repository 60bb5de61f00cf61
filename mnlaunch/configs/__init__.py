"""Generates the accelerate, DeepSpeed, sbatch and Kubernetes files of a job."""
