"""`mlxnan kernels`: run a program, and list the fused kernels of its compiled functions."""

import argparse
from typing import Any

from mlxnan.cli import target
from mlxnan.cli.settings import Settings
from mlxnan.cli.supervisor import Supervisor, say
from mlxnan.fusion import telling
from mlxnan.graph.nodes import Window
from mlxnan.record import history
from mlxnan.report import json_view, kernel_text
from mlxnan.report.terminal import literal
from mlxnan.report.words import counted


def add_to(commands: Any) -> None:
    summary = "run a program and map each fused kernel to its ops and source lines"
    parser = commands.add_parser(
        "kernels",
        help=summary,
        description=summary,
        usage="mlxnan kernels [--json FILE] (script.py | -m module) [args]",
        allow_abbrev=False,
    )
    parser.add_argument("--json", metavar="FILE", help="also write the map to FILE")
    target.add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    program, file = target.prepared(options)
    return _Mapper(Settings(file, strict=False)).run(program)


class _Mapper(Supervisor):
    def begin(self) -> None:
        """The map is written once, at the end."""

    def __call__(self, window: Window) -> None:
        """A program with NaN in it has kernels too, so nothing is checked."""

    def conclude(self) -> int | None:
        kernels = telling.kernels_of(history.traces)
        for line in kernel_text.map_lines(kernels):
            print(literal(line).plain)
        summary = (
            f"{counted(len(kernels), 'fused kernel')} in {counted(len(history.traces), 'trace')}"
        )
        say(summary + (", the last ones" if len(history.traces) == history.MOST_TRACES else ""))
        fields = {"format": json_view.FORMAT, "kernels": list(map(json_view.kernel_dict, kernels))}
        try:
            if self.settings.json is not None:
                self.settings.json.write_json(fields)
        except OSError as error:
            say(f"cannot write the map: {error}")
            return 2
        return 2 if self.recorder.failed else None
