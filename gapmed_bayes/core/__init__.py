"""Utilities for every layer: errors, options, formatting, atomic writes, concurrency and JIT compilation."""
