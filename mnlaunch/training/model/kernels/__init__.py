"""Fused kernels, which are compiled and hold no collective, and attention over packed rows."""
