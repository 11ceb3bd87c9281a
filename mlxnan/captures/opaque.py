"""A call that could not be seen into is code, so a capture holds what it took and gave."""

from mlxnan.fusion.opaque import Recorded, Runs, runs_in

__all__ = ["Recorded", "Runs", "runs_in"]
