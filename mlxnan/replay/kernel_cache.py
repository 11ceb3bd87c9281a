"""A private cache of fused kernels for a child, and the sources that MLX leaves in it.

The CPU and CUDA back ends keep their kernels on disk, and Metal does not.
"""

import os
import re
from pathlib import Path

import mlx.core as mx

from mlxnan import compat

_CPU_VARIABLE, _CUDA_VARIABLE = "MLX_CPU_CACHE_DIR", "MLX_PTX_CACHE_DIR"
# A fused kernel's name starts with an output, its dtype, and a primitive.
_STEP = r"[A-Z]+[a-zV]\d+[IO]?"


class PrivateCache:
    """A cache for child processes, in a folder that the caller removes."""

    def __init__(self, temp: Path, like_users: bool) -> None:
        self.folder, self._cuda, self._temp = compat.kernel_folder(temp), temp / "ptx", temp
        self.folder.mkdir(parents=True, exist_ok=True)
        self._users = [users_folder(), _users_cuda_folder()] if like_users else []
        # MLX never writes to a kernel that exists, so links leave the user's files untouched.
        for library in users_folder().glob("lib*.so") if like_users else ():
            (self.folder / library.name).symlink_to(library.absolute())
        self._link_cuda_kernels(fused_too=like_users)

    def _link_cuda_kernels(self, fused_too: bool) -> None:
        """Link the user's CUDA modules, so that no cache builds gathers and the like again."""
        users = _users_cuda_folder().absolute()
        for module in users.rglob("*.ptx"):
            name = module.relative_to(users)  # a long one is split into folders
            if fused_too or not re.match(f"{_STEP}[A-Z]", str(name)):
                (self._cuda / name).parent.mkdir(parents=True, exist_ok=True)
                for part in (name, name.with_suffix(".txt")):  # which lists its functions
                    (self._cuda / part).symlink_to(users / part)

    def environment(self) -> dict[str, str]:
        """Return the environment in which a child uses this cache."""
        kept = {name: value for name, value in os.environ.items() if name != _CPU_VARIABLE}
        return kept | {"TMPDIR": str(self._temp), _CUDA_VARIABLE: str(self._cuda)}

    def sources(self) -> dict[str, str]:
        """Return the source of each kernel that was generated here, by file name."""
        found = {path.name: path for path in self.folder.glob("*.cpp")}
        found |= {str(path.relative_to(self._cuda)): path for path in self._cuda.rglob("*.cu")}
        return {name: _read(path) for name, path in sorted(found.items())}

    def source(self, name: str) -> str | None:
        """Return the source of the kernel that this cache runs under a file name."""
        paths = [folder / name for folder in (self.folder, self._cuda, *self._users)]
        return next((_read(path) for path in paths if path.is_file()), None)


def _users_temp() -> str:
    return next(filter(None, map(os.environ.get, ("TMPDIR", "TMP", "TEMP", "TEMPDIR"))), "/tmp")


def users_folder() -> Path:
    """Return the folder in which MLX keeps this user's CPU kernels."""
    chosen = os.environ.get(_CPU_VARIABLE)
    # Older versions ignore the variable, and never make the folder.
    return Path(chosen) if chosen and os.path.isdir(chosen) else compat.kernel_folder(_users_temp())


def _users_cuda_folder() -> Path:
    return Path(os.environ.get(_CUDA_VARIABLE) or Path(_users_temp(), "mlx", mx.__version__, "ptx"))


def _read(path: Path) -> str:
    """Return a kernel without the preamble that CUDA and older versions put before it."""
    text = path.read_text(encoding="utf-8", errors="replace")
    start = text.find("template <") if path.suffix == ".cu" else text.rfind('extern "C"')
    return text[max(start, 0) :]


def is_source_of(source: str, primitives: list[str]) -> bool:
    """Return whether a source defines the kernel of these primitives, going by its name."""
    steps = "".join(rf"{_STEP}{re.escape(name)}[A-Z]+" for name in primitives)
    return re.search(rf"void {steps}_", source) is not None
