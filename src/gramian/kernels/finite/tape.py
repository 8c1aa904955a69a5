"""What autograd's record of one forward pass says about where each parameter is used."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor
from torch.autograd.function import BackwardCFunction

Step: TypeAlias = Any  # a node of the autograd graph; its saved values have no static type

# The products that make a weighted layer, each with the place of its bias among its operands.
_PRODUCTS = {
    "Addmm": 0,
    "Addmv": 0,
    "Baddbmm": 0,
    "Convolution": 2,
    **dict.fromkeys(("Mm", "Mv", "Dot", "Bmm", "Trilinear", "Embedding", "EmbeddingBag"), None),
}


def op(step: Step) -> str:
    """The operation's name: 'Addmm' for AddmmBackward0. A user's own function may do anything."""
    if isinstance(step, BackwardCFunction):
        return getattr(step, "stands_for", "custom")
    return step.name().partition("Backward")[0]


def shape_of(step: Step, result: int = 0) -> tuple[int, ...]:
    """The shape of one of the step's results."""
    return tuple(step._input_metadata[result].shape)


def operands(step: Step) -> list[Step]:
    """The steps that made each operand; None where it needs no gradient."""
    return [source for source, _ in step.next_functions]


class Tape:
    """The steps behind `output`, each after its operands. `uses[step]` lists each reader and its operand's place."""

    def __init__(self, output: Tensor, parameters: Mapping[str, Tensor]) -> None:
        self.steps: list[Step] = []
        self.uses: dict[Step, list[tuple[Step, int]]] = defaultdict(list)
        seen: set[Step] = set()
        pending = [(output.grad_fn, False)] if output.grad_fn else []
        while pending:
            step, finished = pending.pop()
            if finished:
                self.steps.append(step)
            elif step not in seen:
                seen.add(step)
                pending.append((step, True))
                for place, source in enumerate(operands(step)):
                    if source is not None:
                        self.uses[source].append((step, place))
                        pending.append((source, False))
        names = {id(tensor): name for name, tensor in parameters.items()}
        self.leaves: dict[Step, str] = {
            step: names[id(step.variable)]
            for step in self.steps
            if id(getattr(step, "variable", None)) in names
        }

    def behind(self, step: Step) -> set[str]:
        """The parameters that a step's result depends on."""
        found, pending = {step}, [step]
        while pending:
            fresh = set(operands(pending.pop())) - found - {None}
            found |= fresh
            pending += fresh
        return {self.leaves[source] for source in found if source in self.leaves}

    def last_layers(self, inputs: Sequence[Tensor]) -> tuple[set[str], set[str]]:
        """The output layer's parameters, and the weights of each layer that only the output layer follows.

        A weighted layer is a product of something that depends on the `inputs` with something that does not.
        """
        # For each step that ignores the input, the parameters behind it.
        held: dict[Step, frozenset[str]] = {}
        weights: dict[Step, set[str]] = {}
        shifts: dict[Step, set[str]] = {}
        for step in self.steps:
            sources = operands(step)
            name = op(step)
            bias = 1 if name == "Add" else _PRODUCTS.get(name)
            main = [source for place, source in enumerate(sources) if place != bias]
            reads_tokens = not all(x.requires_grad for x in inputs) and (
                name.startswith(("Embedding", "Index")) or (name in _PRODUCTS and None in main)
            )
            fixed = [held[source] for source in sources if source in held]
            if step in self.leaves:
                held[step] = frozenset([self.leaves[step]])
            elif not (reads_tokens or any(getattr(step, "variable", None) is x for x in inputs)) and all(
                source is None or source in held for source in sources
            ):
                held[step] = frozenset().union(*fixed)
            elif name == "Add":
                shifts[step] = set().union(*fixed)
            elif (name in _PRODUCTS or reads_tokens) and (
                found := set().union(*(held.get(s, ()) for s in main))
            ):
                weights[step], shifts[step] = found, set().union(*fixed) - found

        later: dict[Step, int] = {}  # the most weighted layers on any path from a step to the output
        for step in reversed(self.steps):
            later[step] = max(
                (later[reader] + (reader in weights) for reader, _ in self.uses[step]), default=0
            )
        output = [names for step, names in (*weights.items(), *shifts.items()) if later[step] == 0]
        hidden = [names for step, names in weights.items() if later[step] == 1]
        return set().union(*output) if weights else set(), set().union(*hidden)
