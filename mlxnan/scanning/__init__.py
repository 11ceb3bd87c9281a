"""Counts the NaN and Inf in weights and data, with no program to run.

In: a tree of arrays, or safetensors, npy, npz and GGUF files. Out: an `ArrayScan` for each array.
Read `in_memory.py` first for `mlxnan.scan`, and `on_disk.py` for the command.
"""
