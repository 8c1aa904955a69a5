"""A graph with its spelling removed: no dead edge, repeated activation, trivial op, concat, gate or classifier."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gramian.frames.layout.model import Grid
from gramian.graph import nodes as ops
from gramian.graph.model import INPUT, Graph

_SQUASHING = ("sigmoid", "hardsigmoid")


class Part(NamedTuple):
    """A run of channels: the whole output of `node`, flattened if `flat`, or zeros if `node` is None."""

    node: str | None
    channels: int
    flat: bool = False


View: TypeAlias = tuple[Part, ...]


@dataclass(frozen=True)
class Simplified:
    """`reads` holds what each remaining node reads, in graph order; only a sum reads more than one view."""

    reads: dict[str, list[View]]
    grids: dict[str, Grid]
    activations: frozenset[str]
    gates: tuple[str, ...]
    reads_input: bool


def sources(views: list[View]) -> set[str]:
    """The nodes whose outputs make up the views."""
    return {part.node for view in views for part in view if part.node is not None}


def simplify(graph: Graph) -> Simplified:
    """The nodes that carry the input to some activation that in turn reaches the output."""
    rewriter = _Rewriter(graph)
    for node in graph.nodes:
        rewriter.views[node.id] = rewriter.view(node)
    reads, grids = rewriter.reads, rewriter.grids
    reaching = sources([rewriter.views[graph.output]])
    kept: set[str] = set()
    before_layer: set[str] = set()
    activations = set()
    for name in reversed(reads):
        if name not in reaching:
            continue
        node, read = graph[name], sources(reads[name])
        reaching |= read
        if isinstance(node, ops.Activate) or (isinstance(node, ops.Softmax) and name in before_layer):
            activations.add(name)
            kept.add(name)
        if name in kept:
            kept |= read
        if name in kept or name in before_layer or isinstance(node, ops.Weighted):
            before_layer |= read
    reads = {name: views for name, views in reads.items() if name in kept}
    parts = [part for views in reads.values() for view in views for part in view]
    if all(part.flat for part in parts if part.node == INPUT):
        grids[INPUT] = (math.prod(grids[INPUT]), 1, 1)
    gates = tuple(name for name in rewriter.gates if name in graph.live)
    return Simplified(reads, grids, frozenset(activations), gates, INPUT in reaching)


class _Rewriter:
    """Gives each node, in graph order, a view of the nodes that remain."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.views: dict[str, View] = {INPUT: (Part(INPUT, graph.input_shape[0]),)}
        self.reads: dict[str, list[View]] = {}
        self.grids: dict[str, Grid] = {INPUT: graph.grid(INPUT)}
        self.depths: defaultdict[str, int] = defaultdict(int)
        self.gates: list[str] = []
        self.applied: dict[object, str] = {}

    def view(self, node: ops.Node) -> View:
        views = [self.views[name] for name in node.inputs]
        nothing = (Part(None, self.graph.shapes[node.id][0]),)
        if isinstance(node, ops.Multiply):
            return self._main_path(node, views) if all(sources([view]) for view in views) else nothing
        if isinstance(node, ops.Concat):
            return tuple(part for view in views for part in view)
        views = [view for view in views if sources([view])]
        if not views or (isinstance(node, ops.Scale) and node.factor == 0):
            return nothing
        if isinstance(node, ops.Flatten):
            area = math.prod(self.graph.grid(node.inputs[0])[1:])
            return tuple(Part(part.node, part.channels * area, part.flat or area > 1) for part in views[0])
        if isinstance(node, ops.Activate):
            return self._activate(node, views[0])
        if isinstance(node, ops.Slice):
            return self._slice(node, views[0])
        if len(views) == 1 and self._does_nothing(node):
            return views[0]
        return self._keep(node, views)

    def _keep(self, node: ops.Node, views: list[View]) -> View:
        self.reads[node.id] = views
        self.grids[node.id] = self.graph.grid(node.id)
        self.depths[node.id] = 1 + max(self.depths[name] for name in sources(views))
        return (Part(node.id, self.grids[node.id][0]),)

    def _does_nothing(self, node: ops.Node) -> bool:
        if isinstance(node, ops.Scale):
            return node.factor == 1
        if isinstance(node, ops.Pad):
            return not any(node.sizes)
        if isinstance(node, ops.Pool):
            return node.kernel == node.step == (1, 1)
        if isinstance(node, ops.GlobalAvgPool | ops.AdaptiveAvgPool):
            return self.graph.grid(node.id) == self.graph.grid(node.inputs[0])
        return isinstance(node, ops.Add)

    def _is_activation(self, name: str, kinds: tuple[str, ...]) -> bool:
        node = None if name == INPUT else self.graph[name]
        return isinstance(node, ops.Activate) and node.name in kinds

    def _activate(self, node: ops.Activate, view: View) -> View:
        if node.name == "relu" and all(self._is_activation(name, ("relu",)) for name in sources([view])):
            return view
        first, grid = view[0], self.graph.grid(node.id)
        flattened = len(view) == 1 and first.flat
        if flattened and first.node is not None:  # flattening commutes with an elementwise function
            grid = self.grids[first.node]
            view = (Part(first.node, grid[0]),)
        slopes = node.owner("weight") if self.graph.tensor_shapes(node) else None
        name = self.applied.setdefault((self.graph.activation(node), slopes, view), node.id)
        if name == node.id:
            self._keep(node, [view])
            self.grids[name] = grid
        return (Part(name, self.graph.shapes[node.id][0], flattened),)

    def _slice(self, node: ops.Slice, view: View) -> View:
        inside, masked, start = [], [], 0
        for part in view:
            touched = start < node.stop and node.start < start + part.channels
            if node.start <= start and start + part.channels <= node.stop:
                inside.append(part)
            masked.append(part if touched else Part(None, part.channels))
            start += part.channels
        if sum(part.channels for part in inside) == node.stop - node.start:
            return tuple(inside)
        if not sources([tuple(masked)]):
            return (Part(None, node.stop - node.start),)
        return self._keep(node, [tuple(masked)])

    def _main_path(self, node: ops.Multiply, views: list[View]) -> View:
        """The factor with the most entries; among equals, one that is no sigmoid, then the nearest the input."""

        def rank(at: int) -> tuple[int, bool, int]:
            names = sources([views[at]])
            squashed = all(self._is_activation(name, _SQUASHING) for name in names)
            return -self.graph.size(node.inputs[at]), squashed, max(self.depths[name] for name in names)

        if len(views) > 1:
            self.gates.append(node.id)
        return views[min(range(len(views)), key=rank)]
