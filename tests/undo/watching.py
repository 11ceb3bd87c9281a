"""Runs a loop under `watch`, and gives the texts of its reports on one line each."""

import warnings
from contextlib import contextmanager, nullcontext

import pytest

import mlxnan


def _flat(text):
    return " ".join(str(text).split())


@contextmanager
def skipping(on_nan="skip"):
    """Yields a list that has the reports at the end. With None, nothing is watched."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with mlxnan.watch(on_nan) if on_nan else nullcontext():
                yield texts
        finally:
            texts += [_flat(each.message) for each in caught]
            assert not [text for text in texts if text.startswith("mlxnan: ")]


def stopped(train):
    with pytest.raises(mlxnan.NonFiniteError) as caught, skipping():
        train()
    return _flat(caught.value)
