"""Every row's gradient of a linear layer from one batched backward pass.

For z = a W^T the gradient of f_i by W is sum_t outer(df_i/dz_t, a_t). That is all of it when autograd's
record shows no other use of W, and one pass gives it for every i when each row z_t reaches just one f_i. Both
conditions are checked on every batch; the second by a further pass with a different weight on each f_i.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gramian.kernels.tangents.features import Gradients, joined
from gramian.kernels.tangents.tape import Step, Tape, op


class NotLayerwiseError(Exception):
    """A batch breaks a condition of the shortcut, so whole Jacobians are needed."""


@dataclass(frozen=True)
class Use:
    """`step` adds `scale` times a parameter to each of its rows, or multiplies `inputs` by that."""

    step: Step
    scale: float
    inputs: Tensor | None


def linear_uses(tape: Tape) -> dict[str, list[Use]]:
    """The parameters that serve only as weights, or only as biases, of linear layers."""
    found = {name: _uses_of(tape, leaf) for leaf, name in tape.leaves.items()}
    return {name: uses for name, uses in found.items() if uses}


def _uses_of(tape: Tape, leaf: Step) -> list[Use] | None:
    shape, uses, ways = leaf.variable.shape, [], set()
    pending = [(leaf, 1.0, False)]
    while pending:
        source, scale, transposed = pending.pop()
        for step, place in tape.uses[source]:
            name = op(step)
            if name == "T":
                pending.append((step, scale, not transposed))
            elif name in ("Mul", "Div") and place == 0 and (number := _constant(step)):
                pending.append((step, scale * number if name == "Mul" else scale / number, transposed))
            elif len(shape) == 2 and (name, place) == ("Mm", 1):
                uses.append(Use(step, scale, step._saved_self))
                ways.add(transposed)
            elif len(shape) == 2 and (name, place) == ("Addmm", 2):
                uses.append(Use(step, scale * step._saved_alpha, step._saved_mat1))
                ways.add(transposed)
            elif (
                len(shape) == 1 and (name, place) in (("Addmm", 0), ("Add", 1)) and _shape(step)[-1:] == shape
            ):
                uses.append(Use(step, scale * (step._saved_alpha if place else step._saved_beta), None))
            else:
                return None
    return uses if len(ways) <= 1 else None


def _shape(step: Step) -> tuple[int, ...]:
    return tuple(step._input_metadata[0].shape)


def _constant(step: Step) -> float | None:
    """The second operand of a product or quotient, if it is one fixed number."""
    if getattr(step, "_saved_rounding_mode", None) or any(source for source, _ in step.next_functions[1:]):
        return None
    other = step._saved_other
    return None if getattr(other, "ndim", 0) else float(other)


def factored_size(uses: Sequence[Use], rows: int) -> tuple[int, int] | None:
    """A weight's values per row, as (inputs, sensitivities for one output), if its factors are the cheaper form."""
    inputs = [use.inputs for use in uses if use.inputs is not None]
    if not inputs:
        return None
    positions, wide, tall = sum(map(len, inputs)) // rows, inputs[0].shape[1], _shape(uses[0].step)[-1]
    return (positions * wide, positions * tall) if 0 < positions**2 * (wide + tall) < wide * tall else None


def layerwise_gradients(
    output: Tensor, parameters: Mapping[str, Tensor], factored: Mapping[str, tuple[int, int] | None]
) -> dict[str, Gradients]:
    """The gradients of each row of `output` by the parameters in `factored`, in the form that it gives."""
    rows, outputs = output.shape
    uses = linear_uses(Tape(output, {name: parameters[name] for name in factored}))
    if any(
        name not in uses or (size and factored_size(uses[name], rows) != size)
        for name, size in factored.items()
    ):
        raise NotLayerwiseError
    steps = list(dict.fromkeys(use.step for held in uses.values() for use in held))

    def sensitivities(weights: Tensor) -> list[Tensor]:
        edges = [GradientEdge(step, 0) for step in steps]
        found = torch.autograd.grad(output, edges, weights, retain_graph=True, allow_unused=True)
        if any(part is None or not part.numel() or part[..., 0].numel() % rows for part in found):
            raise NotLayerwiseError
        return [part.reshape(-1, 1, part.shape[-1]) for part in found]

    units = torch.eye(outputs, dtype=output.dtype, device=output.device)
    passes = [sensitivities(unit.expand(rows, outputs)) for unit in units]
    marks = torch.linspace(1, 2, rows).to(output)
    mixture = (2 + torch.arange(outputs).cos()).to(output)
    marked = sensitivities(torch.outer(marks, mixture))
    by_step = {}
    for index, step in enumerate(steps):
        found = joined([parts[index] for parts in passes], 1)
        mixed = found[:, 0] * mixture if outputs == 1 else mixture @ found
        batch_first = _batch_comes_first(mixed, marked[index][:, 0], marks)
        by_step[step] = _by_row(found, rows, batch_first), batch_first

    gradients = {}
    for name, held in uses.items():
        scaled = [
            by_step[use.step][0] if use.scale == 1 else by_step[use.step][0] * use.scale for use in held
        ]
        right = joined(scaled, 1)
        inputs = [
            _by_row(use.inputs.detach(), rows, by_step[use.step][1]) for use in held if use.inputs is not None
        ]
        if not inputs:
            gradients[name] = Gradients(right.sum(1, keepdim=True) if right.shape[1] > 1 else right)
        elif factored[name]:
            gradients[name] = Gradients(right, joined(inputs, 1))
        else:
            gradients[name] = Gradients((right.flatten(2).mT @ joined(inputs, 1)).view(rows, 1, outputs, -1))
    return gradients


def _by_row(values: Tensor, rows: int, batch_first: bool) -> Tensor:
    """(rows x positions, ...) or (positions x rows, ...) as (rows, positions, ...)."""
    return values.unflatten(0, (rows, -1)) if batch_first else values.unflatten(0, (-1, rows)).transpose(0, 1)


def _batch_comes_first(plain: Tensor, marked: Tensor, marks: Tensor) -> bool:
    """The layout in which weighting f_i by `marks[i]` scaled just row i's sensitivities by the same."""
    tolerance = 1e3 * torch.finfo(plain.dtype).eps * torch.linalg.vector_norm(marked)
    for batch_first in (True, False):
        seen, expected = (_by_row(part, len(marks), batch_first) for part in (marked, plain))
        if (
            torch.linalg.vector_norm(torch.addcmul(seen, expected, marks[:, None, None], value=-1))
            <= tolerance
        ):
            return batch_first
    raise NotLayerwiseError
