"""Recurrent layers, one step of the whole batch at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cobia.core.host import NDArray
from cobia.cpu.registry import run, store, widened
from cobia.cpu.scalar import sigmoid
from cobia.ops.recurrence import KEPT, Join, Recurrence, RecurrenceBackward


@run.register
def _join(op: Join, *arrays: NDArray) -> None:
    *parts, out = arrays
    out[...] = 0
    for start, part in zip(op.offsets, parts, strict=True):
        out[start : start + part.size] = part.ravel()


def _steps(given: Mapping[str, NDArray], sequence: NDArray, direction: int) -> Iterator[tuple[Any, Any]]:
    """For each step: the sequences that take it, and their places in an array that starts with time."""
    steps, batch = sequence.shape[:2]
    for step in range(steps):
        if "lengths" in given:
            (rows,) = np.nonzero(given["lengths"] > step)
            yield rows, (given["lengths"][rows] - 1 - step if direction else step, rows, direction)
        else:
            yield slice(batch), (steps - 1 - step if direction else step, slice(batch), direction)


def _split(values: NDArray, count: int) -> list[NDArray]:
    size = values.shape[1] // count
    return [values[:, part * size : (part + 1) * size] for part in range(count)]


def _weights(given: Mapping[str, NDArray], direction: int) -> dict[str, NDArray]:
    return {role: widened(given[role][direction]).T for role in given if role.endswith(("_hh", "_hr"))}


@run.register
def _forward(op: Recurrence, *arrays: NDArray) -> None:
    given, cell = dict(zip(op.roles, arrays, strict=True)), op.layer.cell
    for role in op.roles[op.roles.index("y") :] if op.lengths else ():
        given[role][...] = 0
    given["hn"][...] = given["h0"]
    if cell == "lstm":
        store(given["cn"], given["c0"])
    for direction in range(op.layer.directions):
        weights = _weights(given, direction)
        for rows, at in _steps(given, given["y"], direction):
            before, gates = widened(given["hn"][direction, rows]), widened(given["gates"][at])
            recurrent = before @ weights["weight_hh"] + weights.get("bias_hh", 0)
            if cell == "lstm":
                i, f, g, o = _split(gates + recurrent, 4)
                i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
                kept = [i, f, g, o, given["cn"][direction, rows].copy()]
                given["cn"][direction, rows] = c = f * kept[4] + i * g
                h = o * np.tanh(c)
            elif cell == "gru":
                (r, z, _), term = _split(sigmoid(gates + recurrent), 3), _split(recurrent, 3)[2]
                n = np.tanh(_split(gates, 3)[2] + r * term)
                h, kept = n + z * (before - n), [r, z, n, term]
            else:
                h = np.tanh(gates + recurrent) if cell == "tanh" else np.maximum(gates + recurrent, 0)
                kept = [h]
            if op.layer.projection:
                given["unprojected"][at] = h
                h = widened(given["unprojected"][at]) @ weights["weight_hr"]
            if op.keeps:
                given["before"][at], given["kept"][at] = before, np.concatenate(kept, 1)
            given["y"][at] = given["hn"][direction, rows] = h


@run.register
def _backward(op: RecurrenceBackward, *arrays: NDArray) -> None:
    given, cell = dict(zip(op.roles, arrays, strict=True)), op.layer.cell
    for role in op.outputs if op.lengths else ():
        given[role][...] = 0
    store(given["d_h0"], given["d_hn"])
    if cell == "lstm":
        given["d_c0"][...] = given["d_cn"]
    for direction in range(op.layer.directions):
        weights = _weights(given, direction)
        for rows, at in reversed(list(_steps(given, given["d_y"], direction))):
            d_h = given["d_h0"][direction, rows] + widened(given["d_y"][at])
            kept, direct = _split(given["kept"][at], KEPT[cell]), np.zeros((), d_h.dtype)
            if op.layer.projection:
                given["d_h"][at] = d_h
                d_h = widened(given["d_h"][at]) @ weights["weight_hr"]
            if cell == "lstm":
                i, f, g, o, c = kept
                tanh_c = np.tanh(f * c + i * g)
                d_c = given["d_c0"][direction, rows] + d_h * o * (1 - tanh_c * tanh_c)
                given["d_c0"][direction, rows] = d_c * f
                d_gates = [d_c * g * i * (1 - i), d_c * c * f * (1 - f), d_c * i * (1 - g * g)]
                d_gates.append(d_h * tanh_c * o * (1 - o))
            elif cell == "gru":
                r, z, n, term = kept
                d_n, direct = d_h * (1 - z) * (1 - n * n), d_h * z
                d_z = d_h * (widened(given["before"][at]) - n) * z * (1 - z)
                d_gates = [d_n * term * r * (1 - r), d_z, d_n]
                given["d_recurrent"][at] = np.concatenate([*d_gates[:2], d_n * r], 1)
            else:
                d_gates = [d_h * (1 - kept[0] ** 2) if cell == "tanh" else np.where(kept[0] <= 0, 0, d_h)]
            given["d_gates"][at] = np.concatenate(d_gates, 1)
            d_recurrent = widened(given.get("d_recurrent", given["d_gates"])[at])
            given["d_h0"][direction, rows] = d_recurrent @ weights["weight_hh"] + direct
