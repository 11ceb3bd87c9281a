"""Runs a PyTorch reference. Whoever made one has imported PyTorch, so this file never does."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from mlxnan.containment import suppressed
from mlxnan.porting.calls import Arguments, Trace, Weight, leaves
from mlxnan.porting.values import Value


def torch_class(name: str) -> Any:
    """Return `torch.Tensor` or such. Without PyTorch, return what nothing is an instance of."""
    torch = sys.modules.get("torch")
    return functools.reduce(getattr, name.split("."), torch) if torch else ()


def tensor_to_numpy(tensor: Any) -> np.ndarray:
    """Copy a tensor, with a float that is narrower than float32 as float32."""
    tensor = tensor.detach().cpu()
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return np.array((tensor.float() if is_narrow else tensor).resolve_conj().numpy())


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]


class TorchModel:
    """A `torch.nn.Module`, as a `Model`."""

    def __init__(self, module: Any) -> None:
        self._torch = sys.modules["torch"]
        self.root = getattr(module, "_orig_mod", module)  # inside `torch.compile`
        self.modules: dict[str, Any] = dict(self.root.named_modules())
        self.evaluates = False
        if isinstance(self.root, self._torch.jit.ScriptModule):
            raise TypeError(
                "the reference is TorchScript, whose modules cannot be watched. "
                "Pass the module that it was made from."
            )
        floats = (each for each in self.root.parameters() if each.is_floating_point())
        self._like = next(floats, self._torch.zeros(()))

    def signature_of(self) -> Callable[..., Any]:
        return self.root.forward  # type: ignore[no-any-return]

    def converted(self, leaf: Any, data: np.ndarray) -> Any:
        is_index = data.dtype.kind in "iu" and data.itemsize > 2
        tensor = self._torch.from_numpy(np.array(data, np.int64 if is_index else None, order="C"))
        dtype = self._like.dtype if tensor.is_floating_point() else None
        return tensor.to(device=self._like.device, dtype=dtype)

    def trace(self, arguments: Arguments, raises: bool = False) -> Trace:
        torch = self._torch
        trace = Trace(lambda: torch.get_rng_state().numpy().tobytes())

        def enter(path: str, module: Any, args: Any, kwargs: Any) -> None:
            trace.enter(path, module, self._values((args, kwargs)))

        def leave(module: Any, args: Any, output: Any) -> None:
            trace.leave(self._values(output))

        with self._restored(), torch.random.fork_rng(devices=[]), torch.no_grad():
            if self.evaluates:
                self.root.eval()
            with ExitStack() as hooks, suppressed(*(() if raises else (Exception,))) as outcome:
                for path, module in self.modules.items():
                    if not isinstance(module, torch.jit.ScriptModule):
                        before = functools.partial(enter, path)
                        hooks.enter_context(
                            module.register_forward_pre_hook(before, with_kwargs=True)
                        )
                        hooks.enter_context(module.register_forward_hook(leave, always_call=True))
                self.root(*arguments[0], **arguments[1])
        trace.error = outcome.error
        return trace

    def _values(self, tree: Any) -> list[Value]:
        found = leaves(tree, self._torch.Tensor)
        dense = [(name, x) for name, x in found if x.layout == self._torch.strided]
        return [Value(name, tensor_to_numpy(tensor), _dtype(tensor)) for name, tensor in dense]

    @contextmanager
    def _restored(self) -> Iterator[None]:
        """Put back what a forward pass may change: attributes, and buffers like a running mean."""
        tables = [vars(module) for module in self.modules.values()]
        tables += [x for table in tables for x in table.values() if isinstance(x, dict)]
        before = [(table, dict(table)) for table in tables]
        buffers = [(buffer, buffer.clone()) for buffer in self.root.buffers()]
        try:
            yield
        finally:
            for table, items in before:
                if list(map(id, table.values())) != list(map(id, items.values())):
                    table.clear()
                    table.update(items)
            for buffer, values in buffers:
                if not self._torch.equal(buffer, values):
                    buffer.data.copy_(values)

    def weights(self, module: Any) -> dict[str, Weight]:
        own = dict(module.named_parameters(recurse=False)) | dict(
            module.named_buffers(recurse=False)
        )
        for name in getattr(module, "parametrizations", ()):  # as under `weight_norm`
            own[name] = getattr(module, name)
        return {
            name: Weight(tuple(x.shape), _dtype(x), functools.partial(tensor_to_numpy, x))
            for name, x in own.items()
            if x.is_floating_point() and x.numel()
        }

    def coarse_products(self) -> bool:
        return bool(self._like.is_cuda)
