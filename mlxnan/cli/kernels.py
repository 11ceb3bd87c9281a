"""`mlxnan kernels`: list the fused kernels of a program or a capture."""

import argparse
from typing import Any

from mlxnan.captures import files
from mlxnan.cli import target
from mlxnan.cli.report_file import ReportFile
from mlxnan.cli.settings import Settings
from mlxnan.cli.supervisor import Supervisor
from mlxnan.fusion import telling
from mlxnan.graph.nodes import Trace, Window, walk
from mlxnan.guard.rendering import say
from mlxnan.inquiry import replaying
from mlxnan.record import past
from mlxnan.report import json_view, kernel_text
from mlxnan.report.terminal import literal
from mlxnan.report.words import counted


def add_to(commands: Any) -> None:
    summary = "map each fused kernel of a program or a capture to its ops and source lines"
    parser = commands.add_parser(
        "kernels",
        help=summary,
        description=summary,
        usage="mlxnan kernels [--json FILE] (CAPTURE | script.py [args] | -m module [args])",
        allow_abbrev=False,
    )
    parser.add_argument("--json", metavar="FILE", help="also write the map to FILE")
    target.add_arguments(parser)
    parser.set_defaults(run=run, parser=parser)


def run(options: argparse.Namespace) -> int:
    path, options = target.capture_in(options)
    program = target.Target(str(path), []) if path else target.Target.of(options)
    if path is None:
        program.prepare()
    file = None if options.json is None else ReportFile(options.json, program.name)
    if path is None:
        return _Mapper(Settings(file, strict=False)).run(program)
    target.spare_capture(path, options.json)
    graph = replaying.stage(files.read(path), replaying.Changes()).contents.window.graph
    return _show(list(dict.fromkeys(n.trace for n in walk(graph.nodes) if n.trace)), file)


def _show(traces: list[Trace], file: ReportFile | None) -> int:
    kernels = telling.kernels_of(traces)
    for line in kernel_text.map_lines(kernels):
        print(literal(line).plain)
    summary = f"{counted(len(kernels), 'fused kernel')} in {counted(len(traces), 'trace')}"
    say(summary + (", the last ones" if len(traces) == past.MOST_TRACES else ""))
    fields = {"format": json_view.FORMAT, "kernels": list(map(json_view.kernel_dict, kernels))}
    try:
        if file is not None:
            file.write_json(fields)
    except OSError as error:
        say(f"cannot write the map: {error}")
        return 2
    return 0


class _Mapper(Supervisor):
    def begin(self) -> None:
        """The map is written once, at the end."""

    def __call__(self, window: Window) -> None:
        """A program with NaN in it has kernels too, so nothing is checked."""

    def conclude(self) -> int | None:
        status = _show(list(past.traces), self.settings.json)
        return 2 if status or self.recorder.failed else None
