"""Tracing again leaves no mark outside the process, and undoes nothing that others did."""

import builtins
import logging
import queue
import random
import signal
import sys
import threading

import mlx.core as mx
import numpy as np
import pytest
from verify.verifying import verified, verify


def calling(effect):
    """A program that calls a compiled function three times, whose Python has an effect."""

    def program():
        step = mx.compile(lambda x: (effect(), -x)[1])
        for _ in range(3):
            mx.eval(step(mx.ones(2)))

    return program


def in_the_second_run(action):
    """An effect that happens once, while the function is traced again."""
    first = threading.Lock()  # which nothing puts back
    second = threading.Lock()
    return lambda: first.acquire(False) or (second.acquire(False) and action())


def on_another_thread(action):
    """Start a thread, and return what has it do `action` and waits for that."""
    go, done = threading.Lock(), threading.Lock()
    go.acquire(), done.acquire()
    threading.Thread(target=lambda: (go.acquire(), action(), done.release()), daemon=True).start()
    return lambda: (go.release(), done.acquire())


def test_what_it_prints_logs_and_writes_appears_once(tmp_path, capsys, caplog):
    def effect():
        print("out", flush=True)
        print("err", file=sys.stderr)
        logging.getLogger("program").warning("logged")
        print("kept open", file=log, flush=True)
        with (tmp_path / "appended").open("a") as file:
            file.write("line\n")

    with open(tmp_path / "log", "w") as log:
        log.write("before\n")
        assert verified(calling(effect)).traced_again == 2
        log.write("after\n")
        assert "write" not in vars(log)
    assert capsys.readouterr() == ("out\n", "err\n") and caplog.messages == ["logged"]
    assert (tmp_path / "log").read_text() == "before\nkept open\nafter\n"
    assert (tmp_path / "appended").read_text() == "line\n"
    assert type(builtins.open) is type(builtins.next) is type(len)


def test_it_stops_before_it_takes_from_an_iterator():
    numbers = (n for n in range(9))
    report = verify(calling(lambda: next(numbers) + next(iter([1]))))
    assert not report.found and "another item from numbers" in report.notes[0]
    assert next(numbers) == 1


def test_it_stops_before_it_overwrites_a_file(tmp_path):
    path = tmp_path / "shape.txt"

    def program():
        step = mx.compile(lambda x: (path.write_text("first"), -x)[1])
        mx.eval(step(mx.ones(2)))
        path.write_text("later")
        mx.eval(step(mx.ones(2)))

    assert "shape.txt" in verify(program).notes[0] and path.read_text() == "later"


class Trainer:
    def __init__(self):
        self.batches, self.loaded, self.traces, self.drawn = queue.Queue(), 0, 0, []
        self.counts, self.events = {"logged": 0, "traces": 0}, []

    def load(self, *signalled):
        self.batches.put("batch")
        self.loaded += 1
        print("loaded")

    def draw(self):
        self.drawn += np.random.rand(), random.random()


@pytest.mark.parametrize("by", ["thread", "signal handler"])
def test_what_another_does_meanwhile_stays_done(by, capsys):
    trainer = Trainer()
    earlier = signal.signal(signal.SIGUSR1, trainer.load)
    meanwhile = in_the_second_run(
        on_another_thread(trainer.load)
        if by == "thread"
        else lambda: signal.raise_signal(signal.SIGUSR1)
    )

    def effect():
        trainer.traces += 1
        meanwhile()

    try:
        assert verified(calling(effect)).traced_again == 2
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert (trainer.batches.qsize(), trainer.loaded, trainer.traces) == (1, 1, 1)
    assert capsys.readouterr().out == "loaded\n"


def test_what_the_function_shares_with_a_thread_loses_only_its_own_changes():
    trainer, stay, lines, last = Trainer(), threading.Event(), 0, {}

    def log():
        nonlocal lines
        lines += 1
        trainer.loaded += 1
        trainer.counts["logged"] += 1
        trainer.events.append("logged")

    def effect():
        trainer.counts["traces"] += 1
        trainer.events.append("traced")
        last[len(last)] = mx.ones(1)
        meanwhile()
        return lines, trainer.loaded, trainer.counts["logged"]

    meanwhile = in_the_second_run(on_another_thread(log))
    threading.Thread(target=stay.wait).start()
    try:
        assert verified(calling(effect)).traced_again == 2
    finally:
        stay.set()
    assert (lines, trainer.loaded, list(last)) == (1, 1, [0])
    assert (trainer.counts, trainer.events) == ({"logged": 1, "traces": 1}, ["traced", "logged"])


def test_a_random_stream_that_another_thread_draws_from_does_not_go_back():
    trainer, stay = Trainer(), threading.Event()
    threading.Thread(target=stay.wait).start()
    try:
        verified(calling(in_the_second_run(on_another_thread(trainer.draw))))
    finally:
        stay.set()
    trainer.draw()
    assert len(set(trainer.drawn)) == 4
