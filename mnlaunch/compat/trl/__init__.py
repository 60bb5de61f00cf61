"""Patches, private names and version differences of TRL."""
