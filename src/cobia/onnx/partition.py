"""Cutting a graph where a size or a branch depends on data.

Nodes get the earliest *stage* that their operands allow, so that independent reads share one wait. An odd
stage is a segment, which is traced as a whole. An even one has the nodes that no trace can hold, such as
`NonZero`. Work on constants and sizes alone has no stage: each segment repeats what it needs of that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from cobia.onnx.graph import Graph, Node, Variable
from cobia.onnx.lowerings.table import ON_HOST, Role


class Part(NamedTuple):
    """A segment, or one node that runs eagerly."""

    nodes: list[Node]
    is_traced: bool
    inputs: list[Variable]
    read_back: list[Variable]  # Those of the inputs whose values it needs on the host.
    outputs: list[Variable]


class Partition:
    """known: the variables whose values are on the host while tracing, from those given on."""

    def __init__(self, graph: Graph, known: Iterable[Variable] = ()) -> None:
        self.known = set(known)
        self._order = {node: at for at, node in enumerate(graph.nodes)}
        self._stage: defaultdict[Variable, int] = defaultdict(int)
        self._repeated: dict[Variable, Node] = {}
        self._members: defaultdict[int, list[Node]] = defaultdict(list)
        self._reads: dict[Node, list[Variable]] = {}
        self._exported: defaultdict[int, list[Variable]] = defaultdict(list)  # Of the repeated ones.
        self._on_host = {each for node in graph.walk() for each in node.inputs_in(*ON_HOST)}
        self._traced: set[Variable | None] = set()
        for node in graph.nodes:
            self._assign(node)
        for variable in graph.outputs:
            self._export(variable)
        self.parts = self._parts(graph)

    def _is_known(self, variable: Variable) -> bool:
        return variable.constant.weight is None if variable.constant else variable in self.known

    def _assign(self, node: Node) -> None:
        outputs, reads = [each for each in node.outputs if each], self._reads_if_traced(node)
        folds = node.rule.folds and all(n.rule.folds for graph in node.subgraphs for n in graph.walk())
        is_static = folds and all(x.constant or x in self.known or x in self._repeated for x in node.operands)
        is_known = folds and all(map(self._is_known, node.values_read))
        stage = max((self._stage[each] for each in node.operands), default=0)
        if is_static and is_known and not node.subgraphs:
            self._repeated.update(dict.fromkeys(outputs, node))  # On the host even `NonZero` can be traced.
        elif reads is None:
            self._reads[node], is_known = [x for x in node.inputs_in(*ON_HOST) if not x.constant], False
            stage = max([stage, *map(self._export, node.operands)])
            self._members[stage := stage + stage % 2].append(node)
        elif is_static and (is_known or self._on_host.isdisjoint(outputs)):
            self._repeated.update(dict.fromkeys(outputs, node))
        else:
            self._reads[node] = reads
            stage = max([stage, *(self._stage[each] + 1 for each in reads)]) | 1
            self._members[stage].append(node)
            self._traced.update(outputs)
        self.known.update(outputs if is_known else ())
        self._stage.update(dict.fromkeys(outputs, stage))

    def _reads_if_traced(self, node: Node) -> list[Variable] | None:
        """What must be read back for it. None if it is not to be traced, as an `If` is that has a cut."""
        # A sequence that a loop carries would be traced for at each length and position.
        if node.rule.is_eager or not self._traced.issuperset(node.inputs_in(Role.SEQUENCE)):
            return None
        reads = [each for each in node.inputs_in(*ON_HOST) if not each.constant and each not in self.known]
        for branch in node.subgraphs:
            parts = Partition(branch, self.known.intersection(branch.captures)).parts
            if len(parts) > 1 or not all(part.is_traced for part in parts):
                return None
            reads += [each for part in parts for each in part.read_back]
        return reads

    def _export(self, variable: Variable) -> int:
        """Have a segment give it, if it is one that they repeat. Returns the stage that gives it."""
        if variable not in self._repeated:
            return self._stage[variable]
        self._exported[self._stage[variable] | 1].append(variable)
        return self._stage[variable] | 1

    def _parts(self, graph: Graph) -> list[Part]:
        parts, needed = [], set(graph.outputs)
        for stage in sorted({*self._members, *self._exported}, reverse=True):
            members = self._members[stage]
            for own in [members] if stage % 2 else [[node] for node in reversed(members)]:
                parts.append(self._part(own, stage, needed))
                needed.update(parts[-1].inputs)
        return parts[::-1]

    def _part(self, own: list[Node], stage: int, needed: set[Variable]) -> Part:
        is_traced, exported = bool(stage % 2), [*dict.fromkeys(self._exported[stage])]
        nodes = self._with_repeated(own, exported) if is_traced else own
        made = {each for node in nodes for each in node.outputs}
        read = dict.fromkeys(each for node in nodes for each in node.operands)
        return Part(
            nodes,
            is_traced,
            inputs=[each for each in read if each not in made and not each.constant],
            read_back=[*dict.fromkeys(each for node in own for each in self._reads[node])],
            outputs=[each for node in own for each in node.outputs if each and each in needed] + exported,
        )

    def _with_repeated(self, own: list[Node], exported: list[Variable]) -> list[Node]:
        nodes, waiting = set(own), [*exported, *(each for node in own for each in node.operands)]
        while waiting:
            if (node := self._repeated.get(waiting.pop())) and node not in nodes:
                nodes.add(node)
                waiting += node.operands
        return sorted(nodes, key=self._order.__getitem__)
