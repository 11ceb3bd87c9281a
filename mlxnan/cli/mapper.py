"""Prints the fused kernels of a capture, or of a program once it has run."""

from pathlib import Path

from mlxnan.captures import files
from mlxnan.cli.report_file import ReportFile
from mlxnan.cli.supervisor import Supervisor
from mlxnan.fusion import telling
from mlxnan.graph.nodes import Trace, Window, walk
from mlxnan.guard.rendering import say
from mlxnan.inquiry import replaying
from mlxnan.record import past
from mlxnan.report import json_view, kernel_text
from mlxnan.report.terminal import literal
from mlxnan.report.words import counted


def show_capture(path: Path, file: ReportFile | None) -> int:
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


class Mapper(Supervisor):
    def __call__(self, window: Window) -> None:
        """A program with NaN in it has kernels too, so nothing is checked."""

    def conclude(self) -> int | None:
        status = _show(list(past.traces), self.settings.json)
        return 2 if status or self.recorder.failed else None
