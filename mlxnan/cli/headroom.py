"""`bisect --headroom`."""

from mlxnan.cli.supervisor import Supervisor


class HeadroomSupervisor(Supervisor):
    """Also measures the healthy evaluations."""
