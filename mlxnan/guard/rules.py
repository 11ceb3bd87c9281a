"""The alarm rules are in diagnose/rules.py."""

from mlxnan.diagnose.rules import alarming

__all__ = ["alarming"]
