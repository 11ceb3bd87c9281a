"""Which process of a distributed job this is.

It goes by what the launcher sets. Asking MLX would join the job before the program does.
"""

import functools
import json
import os
from pathlib import Path
from typing import NamedTuple

# Files with one entry for each rank, and variables that hold their number.
_LISTS = ("MLX_HOSTFILE", "MLX_IBV_DEVICES")
_SIZES = ("OMPI_COMM_WORLD_SIZE", "MLX_WORLD_SIZE")
# These tell a job from others that run at the same time.
_JOB = ("MLX_JACCL_COORDINATOR", "NCCL_HOST_IP", "NCCL_PORT", "PMIX_NAMESPACE")


class Rank(NamedTuple):
    """One process of a job of `size` processes."""

    number: int
    size: int
    job: str  # the same on all ranks


@functools.cache
def own() -> Rank | None:
    """Return this process's rank, or None unless it is one of several."""
    env = os.environ
    try:
        number = int(env.get("MLX_RANK") or env["OMPI_COMM_WORLD_RANK"])
        listed = json.loads(next((Path(env[v]).read_text() for v in _LISTS if v in env), "[]"))
        size = next((int(env[v]) for v in _SIZES if v in env), len(listed))
    except (KeyError, OSError, TypeError, ValueError):
        return None
    job = repr([listed, *map(env.get, _JOB)])
    return Rank(number, size, job) if size > 1 else None


def own_path(path: Path) -> Path:
    """Put this rank into a file name, as in `report.rank2.json`, unless the process is alone."""
    if (rank := own()) is None:
        return path
    return path.with_name(f"{path.stem}.rank{rank.number}{path.suffix}")
