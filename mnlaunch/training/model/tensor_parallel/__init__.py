"""Megatron-style tensor and sequence parallelism for transformers models."""
