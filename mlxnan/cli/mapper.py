"""Prints the fused kernels of a capture, or of a program once it has run."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from mlxnan.captures import files
from mlxnan.cli.options import ReportFile
from mlxnan.cli.supervisor import Supervisor
from mlxnan.core.console import print_line
from mlxnan.diagnose.capture_changes import WhatIfOptions, apply_what_if
from mlxnan.fusion import description
from mlxnan.graph.nodes import Evaluation, Trace
from mlxnan.graph.walk import walk
from mlxnan.monitor.output import say
from mlxnan.record.traces import MOST_TRACES, process_traces
from mlxnan.report import json_view
from mlxnan.report.model import Kernel
from mlxnan.report.words import counted, location


def show_capture(path: Path, file: ReportFile | None) -> int:
    """Print the kernels of a capture, and return the exit status."""
    graph = apply_what_if(files.read(path), WhatIfOptions()).contents.evaluation.graph
    return _show(list(dict.fromkeys(n.trace for n in walk(graph.nodes) if n.trace)), file)


def _show(traces: list[Trace], file: ReportFile | None) -> int:
    kernels = description.kernels_of(traces)
    for line in _lines(kernels):
        print_line(line)
    summary = f"{counted(len(kernels), 'fused kernel')} in {counted(len(traces), 'trace')}"
    say(summary + (", the last ones" if len(traces) == MOST_TRACES else ""))
    fields = {"format": json_view.FORMAT, "kernels": [kernel.as_json() for kernel in kernels]}
    try:
        if file is not None:
            file.write_json(fields)
    except OSError as error:
        say(f"cannot write the map: {error}")
        return 2
    return 0


def _lines(kernels: list[Kernel]) -> Iterator[str]:
    """Yield the text. Kernels that differ only in their module are listed once."""
    for function, count in Counter(kernel.function for kernel in kernels).items():
        yield f"{function}(): {counted(count, 'kernel')}"
        alike = Counter((k.name, k.by_line) for k in kernels if k.function == function)
        for (name, lines), times in alike.items():
            yield f"  {name}{f' ({times} times)' if times > 1 else ''}"
            for frames, ops in lines:
                yield f"      {location(frames[0]) if frames else 'unknown line'}  {', '.join(ops)}"
            if not lines:
                yield "      could not be matched with the recorded ops"


class Mapper(Supervisor):
    """A supervisor that checks nothing, and prints the kernels at the end."""

    def __call__(self, evaluation: Evaluation) -> None:
        """Check nothing, because a program with NaN in it has kernels too."""

    def conclude(self) -> int | None:
        status = _show(list(process_traces), self.settings.json)
        return 2 if status or self.recorder.failed else None
