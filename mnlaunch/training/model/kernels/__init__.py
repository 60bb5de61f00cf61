"""Fused kernels: compiled regions that hold no collective, and attention over packed rows."""
