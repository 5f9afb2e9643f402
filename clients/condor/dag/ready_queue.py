"""The queue of nodes that are ready to submit their jobs, or to run a script."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping

from clients.condor.dag.graph import DagNode

_HeapEntry = tuple[int, int, DagNode]  # the negated priority, the order of arrival, and the node


class ReadyQueue:
    """Ready nodes in order of priority, with limits on how many may be active at once."""

    def __init__(self, limits_of: Callable[[DagNode], Mapping[Hashable, int]]) -> None:
        """`limits_of` gives the groups that a node is in, each with its most active nodes."""
        self._limits_of = limits_of
        self._heap: list[_HeapEntry] = []
        # Nodes wait here, by group, while that group is at its limit.
        self._blocked: defaultdict[Hashable, list[_HeapEntry]] = defaultdict(list)
        self._waiting: set[DagNode] = set()
        self._groups_by_node: dict[DagNode, set[Hashable]] = {}
        self._numbers = itertools.count()
        self.active_counts: Counter[Hashable] = Counter()

    def add(self, node: DagNode) -> None:
        self._waiting.add(node)
        heapq.heappush(self._heap, (-node.priority, next(self._numbers), node))

    def discard(self, node: DagNode) -> None:
        self._waiting.discard(node)

    def next(self) -> DagNode | None:
        """Return the next node that the limits allow, and count it as active."""
        while self._heap:
            *_, node = entry = heapq.heappop(self._heap)
            limits = self._limits_of(node)
            full = [group for group, limit in limits.items() if self.active_counts[group] >= limit]
            if node in self._waiting and not full:
                self.mark_active(node)
                return node
            if node in self._waiting:
                heapq.heappush(self._blocked[full[0]], entry)
            for group in limits.keys() - full:  # The node may have been woken for this free place.
                self._wake(group)
        return None

    def mark_active(self, node: DagNode) -> None:
        self._waiting.discard(node)
        self._groups_by_node[node] = set(self._limits_of(node))
        self.active_counts.update(self._groups_by_node[node])

    def release(self, node: DagNode, group: Hashable) -> None:
        """Stop counting an active node in one of its groups."""
        if group in self._groups_by_node.get(node, ()):
            self._groups_by_node[node].remove(group)
            self.active_counts[group] -= 1
            if not self.active_counts[group]:
                del self.active_counts[group]
            self._wake(group)

    def mark_finished(self, node: DagNode) -> None:
        for group in list(self._groups_by_node[node]):
            self.release(node, group)
        del self._groups_by_node[node]

    def _wake(self, group: Hashable) -> None:
        if blocked := self._blocked.get(group):
            heapq.heappush(self._heap, heapq.heappop(blocked))
            if not blocked:
                del self._blocked[group]
