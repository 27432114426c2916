"""Whatever follows a product, as one program and its operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cobia.core.layout import alignment
from cobia.core.op import Op
from cobia.core.plan import Pointer
from cobia.cuda.ops.program import Binding, bind_runs, identity
from cobia.cuda.plan.params import View
from cobia.ops import fused
from cobia.ops.compound import ExtendedEpilogue
from cobia.ops.program import Builder, Program, Value


class Epilogue(NamedTuple):
    program: Program  # On the product's result, or its two halves, and then on `operands`.
    operands: tuple[View, ...]  # Further inputs, and then stored outputs.
    shape: tuple[int, ...]  # Of them all.
    halves: bool = False
    sums: tuple[View, ...] = ()  # For the last results: a row for each chunk's rows, in float32.
    in_fragments: bool = False  # The output is split-K's, and has the accumulators' layout.

    def permute(self, dims: Sequence[int]) -> Epilogue:
        operands = tuple([permuted(view, dims) for view in self.operands])
        return self._replace(operands=operands, shape=tuple(self.shape[dim] for dim in dims))

    def select(self, dim: int, part: slice) -> Epilogue:
        shape = (*self.shape[:dim], len(range(self.shape[dim])[part]), *self.shape[dim + 1 :])
        return self._replace(operands=tuple([sliced(view, dim, part) for view in self.operands]), shape=shape)

    def bind(self, length: int = 1) -> Binding:
        """For a kernel that calls `apply_epilogue`, on runs of `length` along the last dimension."""
        return bind_runs(
            self.program, self.operands, [x.spec for x in self.operands], length, given=1 + self.halves
        )


def permuted(view: View, dims: Sequence[int]) -> View:
    return View(view.pointer, view.spec.permute(dims))


def sliced(view: View, dim: int, part: slice) -> View:
    spec, picked = view.spec, range(view.spec.shape[dim])[part]
    shape, strides = list(spec.shape), list(spec.strides)
    shift = picked.start * strides[dim] * spec.dtype.itemsize
    shape[dim], strides[dim] = len(picked), strides[dim] * picked.step
    pointer = Pointer(view.pointer.base, view.pointer.offset + shift)
    return View(pointer, spec.view(shape, strides)._replace(align=alignment(spec.align | shift)))


def broadcast(view: View, shape: Sequence[int]) -> View:
    return View(view.pointer, view.spec.broadcast(shape))


def flattened(op: Op, inputs: Sequence[View], outputs: Sequence[View]) -> tuple[Op, Sequence[View], Epilogue]:
    """The bare product, its two factors and all that follows. `outputs` leave out any sums."""
    outer = op if isinstance(op, ExtendedEpilogue) else None
    arity = outer.arity if outer else len(inputs)
    product = outer.op if outer else op
    core, factors, program, extras = fused.split(product, inputs[:arity])
    (result,) = product.infer(*(view.spec for view in inputs[:arity]))
    program, extras = program or identity(result.dtype), [broadcast(view, result.shape) for view in extras]
    if not outer:
        return core, factors, Epilogue(program, (*extras, *outputs), result.shape)

    # The first epilogue runs once on each half.
    builder, parts = Builder(), 1 + outer.halves
    operands: list[View] = []
    width = result.shape[outer.dim] // parts

    def halves_of(view: View) -> list[View]:
        return [sliced(view, outer.dim, slice(part * width, (part + 1) * width)) for part in range(parts)]

    def read(view: View) -> Value:
        operands.append(view)
        return builder.input(parts + len(operands) - 1, view.spec.dtype)

    dtype = next(node.dtype for node in program.nodes if node.function == "input" and node.text == "0")
    values = [
        builder.inline(program, [builder.input(part, dtype), *(read(halves_of(x)[part]) for x in extras)])[0]
        for part in range(parts)
    ]
    shape = (*result.shape[: outer.dim], width, *result.shape[outer.dim + 1 :])
    results = builder.inline(outer.program, [*values, *(read(broadcast(x, shape)) for x in inputs[arity:])])
    operands += [*(halves_of(outputs[0]) if outer.keeps else ()), *outputs[outer.keeps :]]
    return (
        core,
        factors,
        Epilogue(builder.finish(values * outer.keeps + results), tuple(operands), shape, outer.halves),
    )
