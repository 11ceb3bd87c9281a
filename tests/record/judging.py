"""Judges mlxnan on one random program. What is right comes from plain runs of the program alone."""

import json
import random
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np
from record.comparing import Replayer, bits
from record.programs import ANY_OP, FAULTS, generate

import mlxnan
from mlxnan import failures
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder

_STATED_LIMIT = "first ran before the watch began"
_ONLY_TESTED = "tested", "compared"
_PLANTS = [*FAULTS, *ANY_OP * 5, *[None] * 10]


class Unfit(Exception):
    """The program can tell nothing, as when MLX itself refuses it."""


class Wrong(Exception):
    """mlxnan is at fault. The first argument is the kind of fault."""


@dataclass(frozen=True)
class Outcome:
    bits: list  # of the results, and of the random state after them
    has_nan: bool
    has_inf: bool  # where none is meant


def outcome(main):
    results, masked = main(), main.__globals__.get("masked", [])
    return outcome_of(results, masked)


def outcome_of(results, masked):
    wide = (x.astype(mx.float32) if x.dtype == mx.bfloat16 else x for x in results + masked)
    values = list(map(np.array, wide))
    return Outcome(
        bits([masked, results, mx.random.state[0]]),
        any(np.isnan(x).any() for x in values),
        any(np.isinf(x).any() for x in values[: len(results)]),
    )


def plain(program):
    try:
        return outcome(program.load())
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, SystemError) as error:
        mx.random.seed(0)  # a failed trace can leave a placeholder there
        raise Unfit("refused by MLX") from error


class Trial:
    """A seed decides on the program, and on how mlxnan runs it."""

    def __init__(self, seed):
        rng = random.Random(f"trial {seed}")
        self.fault, self.decoys = rng.choice(_PLANTS), rng.random() < 0.8
        ways = ["watch", "explain", "compile"] if self.fault != "masked operands" else ["watch"]
        self.way = rng.choice(ways)
        # A swallowed NaN is a fault to `strict`, and plain runs cannot tell if there was one.
        self.strict = self.fault is None and self.way != "explain" and rng.random() < 0.6
        self.program = generate(seed, self.decoys, self.fault, True, self.way == "compile")

    def ask_mlx(self):
        """Run the program without mlxnan. A crash in here is MLX's own."""
        self.plain = plain(self.program)
        if plain(self.program) != self.plain:
            raise Unfit("differs from run to run")
        if self.fault:
            twin = plain(self.program.without_fault())
            if twin.has_nan or twin.has_inf:
                raise Unfit("fails without its planted fault")

    def judge(self):
        """Raises `Wrong`, or says what was checked."""
        failures._warned.clear()
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter("always")
            self._check_replay()
            report = self._first_report()
        said = [str(w.message) for w in shown if str(w.message).startswith("mlxnan: ")]
        if own := [text for text in said if _STATED_LIMIT not in text]:
            raise Wrong("a failure of its own", own[0])
        if not self.plain.has_nan and not self.plain.has_inf:
            if self.fault and report and report.silent and report.silent.kind in _ONLY_TESTED:
                return "alarm: a planted NaN that is only tested"
            if report is not None:
                raise Wrong("false alarm", report)
            return "silent: a fault that reaches no result" if self.fault else "silent: healthy"
        if report is None:
            raise Wrong("missed alarm")
        json.dumps(report.to_dict(), allow_nan=False)
        if report.origin is None:
            raise Wrong("no origin", str(report))
        if self.fault is None:
            return "alarm: a fault that was not planted"
        if self._is_past_a_limit(report):
            return "limit: log(0) behind a function that was compiled before the watch"
        self._check_places(report)
        return f"right origin: {report.origin.phase}"

    def _check_replay(self):
        main = self.program.load()
        with recording(Recorder(seen := Replayer())):
            results = main()
        if outcome_of(results, main.__globals__["masked"]) != self.plain:
            raise Wrong("recording changed the results")
        self._traced_late = any(seen.traced_late)
        if seen.replayed != seen.real:
            raise Wrong("the replay differs")
        if "unseen" in seen.sources:
            raise Wrong("a call went unseen")

    def _first_report(self):
        main, reports = self.program.load(), []
        if self.way == "explain":
            report = mlxnan.explain(main)
            return report if report.found else None
        options = {"on_nan": reports.append, "strict": self.strict}
        if self.way == "compile":
            main.__globals__["compile_step"] = partial(mlxnan.compile, **options)
        with mlxnan.watch(**options) if self.way == "watch" else nullcontext():
            results = main()
        if outcome_of(results, main.__globals__["masked"]) != self.plain:
            raise Wrong("watching changed the results")
        return reports[0] if reports else None

    def _line(self, place):
        frames = [f for f in place.stack if f.file == self.program.file] if place else []
        return frames[-1].line if frames else None

    def _is_past_a_limit(self, report):
        """Only a second run of the function's Python could tell that -inf from a mask."""
        names_the_nan = self._line(report.origin) == self.program.line_of("becomes NaN")
        return self.fault == "log of zero" and self._traced_late and names_the_nan

    def _check_places(self, report):
        text, line = str(report), self._line
        if line(report.origin) != self.program.line_of("origin"):
            raise Wrong("wrong origin", text)
        is_backward = self.fault.startswith("backward")
        if self.fault in FAULTS and is_backward != (report.origin.phase == "backward"):
            raise Wrong("wrong phase", text)
        becomes = self.program.line_of("becomes NaN")
        if becomes and self.plain.has_nan and line(report.nan) != becomes:
            raise Wrong("wrong place of the NaN", text)
