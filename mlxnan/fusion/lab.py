"""Child processes with private kernel caches, under one time budget."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from mlxnan.budget import Budget
from mlxnan.fusion import child
from mlxnan.fusion.cache import PrivateCache

T = TypeVar("T")


class Lab:
    def __init__(self, budget: Budget) -> None:
        self.budget, self._seconds = budget, budget.left
        self._folder = tempfile.TemporaryDirectory(prefix="mlxnan-", ignore_cleanup_errors=True)

    def __enter__(self) -> "Lab":
        return self

    def __exit__(self, *error: object) -> None:
        self._folder.cleanup()

    def cache(self, like_users: bool) -> PrivateCache:
        return PrivateCache(Path(tempfile.mkdtemp(dir=self._folder.name)), like_users)

    def run(
        self,
        cache: PrivateCache,
        job: Callable[..., Iterator[T]],
        *arguments: Any,
        share: float = 1,
    ) -> Iterator[T]:
        """Raises `OutOfTime` once that share of the time that the lab started with is spent."""
        deadline = self.budget.deadline - self._seconds * (1 - share)
        return child.run(job, arguments, cache.environment(), deadline)
