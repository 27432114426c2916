"""A graph in plain values, from which the backend's calls alone rebuild it."""

from __future__ import annotations

from typing import NamedTuple


class Setting(NamedTuple):
    """The arguments of one `cudnnBackendSetAttribute`."""

    attribute: int
    type: int
    length: int
    elements: bytes | tuple[int, ...]  # As C has them; or descriptors, by position among the earlier records.


class Record(NamedTuple):
    kind: int  # A `cudnnBackendDescriptorType_t`.
    settings: tuple[Setting, ...]


class Signature(NamedTuple):
    """What a graph is run with."""

    operands: tuple[int | None, ...]  # The id of each, or None if the graph does not use it.
    scalars: tuple[tuple[int, bytes], ...]  # The id and the value of each.


class GraphDescription(NamedTuple):
    descriptors: tuple[Record, ...]
    operations: tuple[int, ...]  # Their positions among the descriptors.
    signature: Signature
