"""Calls a function as soon as the program has imported MLX, before that import returns."""

import atexit
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from mlxnan.cli import imports

_MLX = "mlx.core"


class ImportHook:
    """A finder that leaves the finding to the others, and only follows the loading."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then
        self._open = 0  # imports of MLX or of mlxnan that have not ended
        # MLX's own. They free what a last check would make again, so they must run after it.
        self._exit_handlers: list[Callable[[], Any]] = []

    @property
    def is_importing(self) -> bool:
        """Whether an import of MLX or of mlxnan is under way."""
        return bool(self._open)

    def install(self) -> None:
        """Call the function now if MLX is loaded, or else wait for its import."""
        if _MLX in sys.modules:
            self._then()
        else:
            sys.meta_path.insert(0, self)

    def end(self) -> None:
        """Give imports back to Python, and run MLX's exit handlers, after the last check."""
        self._remove()
        imports.end()
        for handler in reversed(self._exit_handlers):
            handler()

    def _remove(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Follow MLX, and our modules too: one that imports MLX is not ready until it ends."""
        if name != _MLX and not name.startswith("mlxnan."):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def follow(self, name: str, step: Callable[[], Any]) -> Any:
        """Run one step of an import, and hold back the exit handlers that MLX registers."""
        register = atexit.register
        if name == _MLX:
            atexit.register = partial(self._hold, register)
        self._open += 1
        try:
            return step()
        finally:
            self._open -= 1
            atexit.register = register

    def _hold(self, register: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_code.co_name != "_call_with_frames_removed":  # not from MLX's C++
            return register(handler, *args, **kwargs)
        self._exit_handlers.append(partial(handler, *args, **kwargs))
        return handler

    def loaded(self) -> None:
        """Call the function, if MLX is loaded and no import that is followed is still open."""
        if not self._open and _MLX in sys.modules and self in sys.meta_path:
            self._remove()
            self._then()


class _Loader:
    def __init__(self, loader: Any, hook: ImportHook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._hook.follow(spec.name, partial(self._loader.create_module, spec))

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._hook.follow(module.__name__, partial(self._loader.exec_module, module))
        self._hook.loaded()
