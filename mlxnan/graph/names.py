"""The names by which the program knows a graph's arrays."""

from mlxnan.graph.modules import ModulePath
from mlxnan.graph.nodes import Body, Graph, Node, Var

_WEIGHTS = {"weight", "bias", "w", "b", "scale", "scales", "biases", "embedding", "kernel", "gamma"}


def is_weight_key(key: str) -> bool:
    """Return whether an array's key in a file is a path in a model, such as "layers.0.up"."""
    *path, last = key.split(".")
    return bool(path) and (last in _WEIGHTS or path[0] == "model" or any(map(str.isdigit, path)))


def _is_mlxs_own(body: Body) -> bool:
    """Return whether a compiled function is one of MLX's, such as `nn.log_softmax`."""
    frames = (frame for node in body.nodes for frame in node.site.stack)
    return bool(body.nodes) and all(frame.in_mlx for frame in frames)


class Names:
    """Names arrays: a weight by its path in the model, and others by their key or argument."""

    def __init__(self, graph: Graph) -> None:
        self.weights: dict[Var, tuple[ModulePath, str]] = {}
        self._others = {var: given.name for var, given in graph.inputs.items() if given.name}
        # A dotted key is a path in a model, as data has none.
        loaded = ((v, given.name) for v, given in graph.inputs.items() if given.source == "file")
        self.checkpoint = {var: key for var, key in loaded if key and "." in key}
        self._visit(graph.nodes, {})

    def _visit(self, nodes: list[Node], outer: dict[Var, Var]) -> None:
        """`outer` takes a body's param to the array that was passed for it."""
        for node in nodes:
            for var, attribute in node.weights.items():
                if node.site.module is not None:
                    self.weights.setdefault(outer.get(var, var), (node.site.module, attribute))
            for body in node.bodies:
                if body.role == "call":
                    passed = [outer.get(var, var) for var in node.inputs]
                    outer.update(zip(body.params, passed, strict=False))
                self._visit(body.nodes, outer)
                if not _is_mlxs_own(body):  # the program knows nothing of its parameters
                    for param, name in body.names.items():
                        self._others.setdefault(outer[param], name)

    def is_weight(self, var: Var) -> bool:
        """Return whether an array belongs to a module, or was loaded from a model's file."""
        return var in self.weights or is_weight_key(self.checkpoint.get(var, ""))

    def of(self, variables: list[Var]) -> tuple[str | None, str | None]:
        """Return the best name among several values that are all one array, and its module."""
        for var in variables:
            if var in self.weights:
                module, attribute = self.weights[var]
                return self._as_in_its_file(variables, module.name(attribute), module.name())
        return next((self._others[var] for var in variables if var in self._others), None), None

    def _as_in_its_file(
        self, variables: list[Var], name: str, module: str
    ) -> tuple[str, str | None]:
        """Prefer the key in a checkpoint, if the path only has a wrapper or has lost its start.

        LoRA wraps a layer, and a layer that is quantized has left its model by the time it runs.
        """
        for key in (self.checkpoint[var] for var in variables if var in self.checkpoint):
            parts = iter(name.split("."))
            is_wrapped = all(part in parts for part in key.split("."))
            if key.endswith(f".{name}") or (is_wrapped and key.split(".")[0] == name.split(".")[0]):
                return key, module or key.rpartition(".")[0]
        return name, module or None
