"""What is known of a training run: the course of each model, and the steps that were kept."""

from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from mlxnan import checks
from mlxnan.graph.nodes import Graph, Node, Var
from mlxnan.history.course import Course

# The steps of a healthy run that are held. Without a loss, trouble shows later.
LOOK_BACK, LOOK_BACK_WITHOUT_LOSS = 12, 96
WEIGHT_EVERY, _WEIGHT_GROWTH = 4, 4  # without a loss: how often a weight is measured, and a sign


class Model:
    """What is known of one model's training: its steps so far, its losses, and one weight."""

    def __init__(self) -> None:
        self.steps = 0
        self.course = Course()
        self.shapes: Counter[Hashable] = Counter()  # of the weights that it trains
        self.has_gone_back = False  # so its next step reads weights that no step made
        self._sizes: deque[float] = deque(maxlen=16)

    def go_back(self, number: int) -> None:
        """Forget the losses from a step on."""
        points = [point for point in self.course.points if point[0] < number]
        self.course = Course.of(points, self.course.scale if points else None)
        self._sizes.clear()
        self.has_gone_back = True

    @property
    def lacks_losses(self) -> bool:
        """Whether the program leaves recent losses uncomputed."""
        points = self.course.points
        return len(points) < 3 or points[-3][0] < self.steps - 3

    def measure_weight(self, weights: Sequence[mx.array]) -> None:
        """Note the size of one small weight, in place of a loss."""
        if weights:
            found = checks.statistics(min(weights, key=lambda x: (x.ndim < 2, x.size)))
            self._sizes.append(max(abs(found.finite_min or 0), abs(found.finite_max or 0)))

    @property
    def in_trouble(self) -> bool:
        """Whether there is a sign that it may be diverging."""
        if self.course.is_off:
            return True
        sizes = self._sizes
        return bool(sizes) and self.lacks_losses and sizes[-1] > max(_WEIGHT_GROWTH * min(sizes), 1)


@dataclass(frozen=True)
class Run:
    """A training run, as far as it is known and can be replayed."""

    models: Mapping[Hashable, Model]
    graph: Graph  # the kept steps in order, from the state before the first
    numbers: Mapping[Node, int]  # the step that each of its training nodes is, counted from 1
    is_whole: bool  # the graph reaches the last step
    size: int  # the bytes that are held
    bad: Mapping[Var, mx.array] = field(default_factory=dict)  # the results that failed

    @staticmethod
    def without_steps(models: Mapping[Hashable, Model]) -> "Run":
        """Return a run of which only the losses are known."""
        return Run(models, Graph({}, []), {}, False, 0)
