"""Compares a model with a reference, module by module, and says why they differ.

In: an MLX model, a PyTorch or MLX reference, and arguments. Out: a `Report`. Read `compare.py`
first, and then `forcing.py`. Values are compared in numpy, so that no framework judges itself.
"""
