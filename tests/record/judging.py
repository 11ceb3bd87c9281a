"""Judges mlxnan on one random program. What is right comes from plain runs of the program alone."""

import json
import random
import warnings
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from record.comparing import Replayer, bits
from record.programs import ANY_OP, FAULTS, generate

import mlxnan
from mlxnan import failures
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder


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
    values = [np.array(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x) for x in results]
    values += [np.array(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x) for x in masked]
    return Outcome(
        bits([masked, results, mx.random.state[0]]),
        any(np.isnan(x).any() for x in values),
        any(np.isinf(x).any() for x in values[: len(results)]),
    )


def plain(program):
    try:
        return outcome(program.load())
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
        mx.random.seed(0)  # a failed trace can leave a placeholder there
        raise Unfit("refused by MLX") from error


class Trial:
    """A seed decides on the program, and on how mlxnan runs it."""

    def __init__(self, seed, faults=(None, None, *FAULTS, *ANY_OP * 4, *[None] * 10)):
        rng = random.Random(f"trial {seed}")
        self.fault, self.decoys = rng.choice(faults), rng.random() < 0.8
        self.way = rng.choice(["watch", "watch", "explain", "watch" if self.fault else "strict"])
        self.program = generate(seed, self.decoys, self.fault, whole_api=True)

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
        if own := [str(w.message) for w in shown if str(w.message).startswith("mlxnan: ")]:
            raise Wrong("a failure of its own", own[0])
        if not self.plain.has_nan and not self.plain.has_inf:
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
        self._check_places(report)
        return f"right origin: {report.origin.phase}"

    def _check_replay(self):
        main = self.program.load()
        with recording(Recorder(seen := Replayer())):
            results = main()
        if outcome_of(results, main.__globals__["masked"]) != self.plain:
            raise Wrong("recording changed the results")
        if seen.replayed != seen.real:
            raise Wrong("the replay differs")
        if "unseen" in seen.sources:
            raise Wrong("a call went unseen")

    def _first_report(self):
        main, reports = self.program.load(), []
        if self.way == "explain":
            report = mlxnan.explain(main)
            return report if report.found else None
        with mlxnan.watch(on_nan=reports.append, strict=self.way == "strict"):
            results = main()
        if outcome_of(results, main.__globals__["masked"]) != self.plain:
            raise Wrong("watching changed the results")
        return reports[0] if reports else None

    def _check_places(self, report):
        def line(place):
            frames = [f for f in place.stack if f.file == self.program.file] if place else []
            return frames[-1].line if frames else None

        text = str(report)
        if line(report.origin) != self.program.line_of("origin"):
            raise Wrong("wrong origin", text)
        is_backward = self.fault.startswith("backward")
        if self.fault in FAULTS and is_backward != (report.origin.phase == "backward"):
            raise Wrong("wrong phase", text)
        becomes = self.program.line_of("becomes NaN")
        if becomes and self.plain.has_nan and line(report.nan) != becomes:
            raise Wrong("wrong place of the NaN", text)
