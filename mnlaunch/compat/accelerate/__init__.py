"""Patches, private names and version differences of accelerate."""
