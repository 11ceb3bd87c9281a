"""The origin in the terms of a model: its layer, weight and expert, and the token it was at."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlxnan.report.model import Row, Section
from mlxnan.report.words import listed


@dataclass(frozen=True)
class ModelLocation(Section):
    """Where the origin is in the model and in the data. What is not known is None."""

    json_field = "terms"

    layer: int | None = None
    expert: int | None = None
    weight: str | None = None
    step: int | None = None
    row: int | None = None
    position: int | None = None
    token: int | None = None
    zero_weights: tuple[str, ...] = ()

    def rows(self) -> Iterator[Row]:
        token = f"token id {self.token}" if self.token is not None else ""
        if self.position is not None:
            token = f"position {self.position:,} ({token})"
        model = _named(layer=self.layer, expert=self.expert, parameter=self.weight)
        data = ", ".join(filter(None, (_named(step=self.step, row=self.row), token)))
        if data or self.weight or self.expert is not None:  # the headline names the layer
            yield "Model", ["; ".join(filter(None, (model, data)))]
        if self.zero_weights:
            yield "Zeros", [self._zeros()]

    def short_rows(self) -> Iterator[Row]:
        """The headline names the module, which leads to its layer and its parameters."""
        return replace(self, weight=None).rows()

    def _zeros(self) -> str:
        names = listed(self.zero_weights)
        if len(self.zero_weights) > 1:
            return f"{names} are all zeros, and other values cure this op. Were they loaded?"
        return f"{names} is all zeros, and other values cure this op. Was it loaded?"


def _named(**terms: int | str | None) -> str:
    known = {name: value for name, value in terms.items() if value is not None}
    return ", ".join(
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value}"
        for name, value in known.items()
    )
