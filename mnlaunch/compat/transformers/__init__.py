"""Patches, private names and version differences of transformers."""
