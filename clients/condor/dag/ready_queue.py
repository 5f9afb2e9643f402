"""The queue of nodes that are ready to be submitted."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping

from clients.condor.dag.graph import DagNode

_HeapEntry = tuple[int, int, DagNode]  # the negated priority, the order of arrival, and the node


class ReadyQueue:
    """Ready nodes in order of priority, with limits on how many may be active at once."""

    def __init__(self, limit: int, category_limits: Mapping[str, int]) -> None:
        self._limit, self._category_limits = limit, category_limits
        self._heap: list[_HeapEntry] = []
        # Nodes wait here, by category, while their category is at its limit.
        self._blocked: defaultdict[str, list[_HeapEntry]] = defaultdict(list)
        self._active_by_category: Counter[str] = Counter()
        self._numbers = itertools.count()
        self.active_count = 0

    def add(self, node: DagNode) -> None:
        heapq.heappush(self._heap, (-node.priority, next(self._numbers), node))

    def next(self) -> DagNode | None:
        """Return the next node that the limits allow, and count it as active."""
        while self._heap and self.active_count < self._limit:
            *_, node = entry = heapq.heappop(self._heap)
            limit = self._category_limits.get(node.category, self._limit)
            if self._active_by_category[node.category] < limit:
                self.mark_active(node)
                return node
            heapq.heappush(self._blocked[node.category], entry)
        return None

    def mark_active(self, node: DagNode) -> None:
        self.active_count += 1
        self._active_by_category[node.category] += 1

    def mark_finished(self, node: DagNode) -> None:
        self.active_count -= 1
        self._active_by_category[node.category] -= 1
        if blocked := self._blocked.get(node.category):
            heapq.heappush(self._heap, heapq.heappop(blocked))
