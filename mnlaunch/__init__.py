"""Multi-node fine-tuning with accelerate, DeepSpeed and TRL, from one job file."""

__version__ = "0.2.0"
