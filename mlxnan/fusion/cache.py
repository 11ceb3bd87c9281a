"""MLX's kernel cache on disk, which only its CPU back end has in a form that we can read."""

import os
import re
from pathlib import Path

from mlxnan import compat

_CACHE_VARIABLES = ("MLX_CPU_CACHE_DIR", "MLX_PTX_CACHE_DIR")


def users_folder() -> Path:
    temp = next(filter(None, map(os.environ.get, ("TMPDIR", "TMP", "TEMP", "TEMPDIR"))), "/tmp")
    chosen = os.environ.get(_CACHE_VARIABLES[0])
    # Older versions ignore the variable, and never make the folder.
    return Path(chosen) if chosen and os.path.isdir(chosen) else compat.kernel_folder(temp)


class PrivateCache:
    """A cache for child processes, in a folder that the caller removes."""

    def __init__(self, temp: Path, like_users: bool) -> None:
        self.folder, self._temp = compat.kernel_folder(temp), temp
        self.folder.mkdir(parents=True, exist_ok=True)
        self._users = users_folder() if like_users else None
        # MLX never writes to a library that exists, so links leave the user's files untouched.
        for library in self._users.glob("lib*.so") if self._users else ():
            (self.folder / library.name).symlink_to(library.absolute())

    def environment(self) -> dict[str, str]:
        kept = {name: value for name, value in os.environ.items() if name not in _CACHE_VARIABLES}
        return kept | {"TMPDIR": str(self._temp)}

    def sources(self) -> dict[str, str]:
        """By file name, the kernels that were generated here."""
        return {path.name: _read(path) for path in sorted(self.folder.glob("*.cpp"))}

    def source(self, name: str) -> str | None:
        """The source of the kernel that this cache runs under a file name."""
        paths = [folder / name for folder in (self.folder, self._users) if folder is not None]
        return next((_read(path) for path in paths if path.is_file()), None)


def _read(path: Path) -> str:
    """Older versions put their whole preamble before the kernel."""
    text = path.read_text(encoding="utf-8", errors="replace")
    return text[max(text.rfind('extern "C"'), 0) :]


def is_source_of(source: str, primitives: list[str]) -> bool:
    """A kernel's function is named after its primitives, their dtypes and their operands."""
    steps = "".join(rf"[A-Z]+[a-zV]\d+[IO]?{re.escape(name)}[A-Z]+" for name in primitives)
    return re.search(rf"void {steps}_", source) is not None
