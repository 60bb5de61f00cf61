"""Compares a user's script on a layout with the same script under plain Python."""
