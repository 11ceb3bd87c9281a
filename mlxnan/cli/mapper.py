"""Prints the fused kernels of a capture, or of a program once it has run."""

from pathlib import Path

from mlxnan.captures import files
from mlxnan.cli.report_file import ReportFile
from mlxnan.cli.supervisor import Supervisor
from mlxnan.core.console import literal
from mlxnan.diagnose import what_if
from mlxnan.fusion import description
from mlxnan.graph.nodes import Evaluation, Trace
from mlxnan.graph.walk import walk
from mlxnan.monitor.output import say
from mlxnan.record import trace_log
from mlxnan.report import json_view, kernel_text
from mlxnan.report.words import counted


def show_capture(path: Path, file: ReportFile | None) -> int:
    graph = what_if.apply_what_if(
        files.read(path), what_if.WhatIfOptions()
    ).contents.evaluation.graph
    return _show(list(dict.fromkeys(n.trace for n in walk(graph.nodes) if n.trace)), file)


def _show(traces: list[Trace], file: ReportFile | None) -> int:
    kernels = description.kernels_of(traces)
    for line in kernel_text.map_lines(kernels):
        print(literal(line).plain)
    summary = f"{counted(len(kernels), 'fused kernel')} in {counted(len(traces), 'trace')}"
    say(summary + (", the last ones" if len(traces) == trace_log.MOST_TRACES else ""))
    fields = {"format": json_view.FORMAT, "kernels": list(map(kernel_text.kernel_dict, kernels))}
    try:
        if file is not None:
            file.write_json(fields)
    except OSError as error:
        say(f"cannot write the map: {error}")
        return 2
    return 0


class Mapper(Supervisor):
    def __call__(self, evaluation: Evaluation) -> None:
        """A program with NaN in it has kernels too, so nothing is checked."""

    def conclude(self) -> int | None:
        status = _show(list(trace_log.traces), self.settings.json)
        return 2 if status or self.recorder.failed else None
