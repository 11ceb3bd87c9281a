"""The public `Report`: the findings, and the one place that ties them to their views."""

from dataclasses import dataclass
from typing import Any

from mlxnan.report import json_view, page, text
from mlxnan.report.findings import Findings


@dataclass(frozen=True)
class Report(Findings):
    """The answer for one alarm, or for one healthy call.

    `str(report)` is one screen of text, and `text(verbose=True)` has every row. `to_dict()` has
    every field, and a notebook shows the page.

    Example:
        >>> report = mlxnan.explain(lambda x: mx.log(x), (mx.array(-1.0),))
        >>> report.found, report.headline, report.origin.op
        (True, 'NaN in log', 'log')
    """

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `--json` writes."""
        return json_view.as_dict(self)

    def text(self, verbose: bool = False) -> str:
        """Return the text: at most 30 lines of 80 columns, or with `verbose` every row."""
        return text.as_text(self, verbose)

    def html(self) -> str:
        """Return the page that `--html` writes."""
        return page.as_page(self)

    def __str__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return page.as_fragment(self)
