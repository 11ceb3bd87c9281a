"""`mlxnan replay script.py`."""

from mlxnan.cli.supervisor import Supervisor


class Auditor(Supervisor):
    """Also forces the draws of healthy evaluations to their extremes."""
