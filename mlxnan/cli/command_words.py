"""Reads a target that is written as for the shell: `python x.py`, or an installed script."""

import os
import re
import shlex
import shutil
import subprocess
import sys

from mlxnan.cli.usage import UsageError

_TAKE_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")
_IDENTITY = "import sys; print(sys.prefix, sys.hexversion)"


def interpreter() -> list[str]:
    """Return the words that started this Python, with its flags."""
    return sys.orig_argv[: 1 + len(_split_flags(sys.orig_argv[1:])[0])]


def is_python(word: str) -> bool:
    is_own_file = os.path.exists(word) and os.sep not in word
    return not is_own_file and bool(re.fullmatch(r"python[\d.]*t?", os.path.basename(word)))


def after_python(words: list[str], own: list[str]) -> tuple[bool, list[str]]:
    """Return whether `python ...` names a module, and the target with its arguments.

    `own` is our command with its options. If the interpreter has flags, it starts again with them.
    """
    flags, rest = _split_flags(words[1:])
    if not rest or rest[0] == "-" or rest[0].startswith("-c"):
        raise UsageError("give a script to run, or -m and a module; put code for -c in a file")
    again = [*flags, "-m", "mlxnan", *own, *rest]
    found = shutil.which(words[0])
    if (found or os.sep in words[0]) and not _is_this_python(found or words[0]):
        raise _elsewhere(words[0], [words[0], *again])
    if flags:
        os.execv(sys.executable, [sys.executable, *interpreter()[1:], *again])
    if rest[0].startswith("-m"):
        return True, rest[1:] if rest[0] == "-m" else [rest[0][2:], *rest[1:]]
    return False, rest


def installed_script(name: str, command: str) -> str | None:
    """Return the path of a command such as `mlx_lm.generate`, from beside Python or from PATH."""
    path = shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)
    if path is None:
        return None
    with open(path, "rb") as file:
        head = os.fsdecode(file.read(1024))
    # pip starts Python through a line of shell where the path is long or has a space.
    line = re.match(r"#!(?:/bin/sh\n'''exec')?(.*)", head)
    python = (
        re.search(r'"(.*?python[\d.]*t?)"|(\S*python[\d.]*t?)(?!\S)', line[1]) if line else None
    )
    if python is None:
        return None
    runs_on = (python[1] or python[2]).strip("'")
    if not _is_this_python(shutil.which(runs_on) or runs_on):
        raise _elsewhere(f"{runs_on}, which runs {name},", [runs_on, "-m", "mlxnan", command, path])
    return path


def _split_flags(words: list[str]) -> tuple[list[str], list[str]]:
    flags, rest = [], list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-" and rest[0][1] not in "mc":
        word = rest.pop(0)
        if joined := re.fullmatch(r"(-[^-WXmc]+)([WXmc].*)", word):  # as in -um
            word = joined[1]
            rest.insert(0, f"-{joined[2]}")
        if word == "--":
            break
        flags.append(word)
        if word in _TAKE_A_VALUE and rest:
            flags.append(rest.pop(0))
    return flags, rest


def _is_this_python(path: str) -> bool:
    """Environments share one binary, and a shim is none, so in doubt it is asked."""
    try:
        if os.path.dirname(path) == os.path.dirname(sys.executable):
            return os.path.samefile(path, sys.executable)
        asked = [path, "-I", "-c", _IDENTITY]
        answer = subprocess.run(asked, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError as error:
        raise UsageError(f"cannot run {path}: {error.strerror}") from error
    return os.fsdecode(answer).strip() == f"{sys.prefix} {sys.hexversion}"


def _elsewhere(python: str, command: list[str]) -> UsageError:
    return UsageError(
        f"{python} is not the Python that runs mlxnan ({sys.executable}). "
        f"Install mlxnan there, and run: {shlex.join(command)}"
    )
