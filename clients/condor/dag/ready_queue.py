"""Whose turn it is to be submitted, within the limits on nodes in flight."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping

from clients.condor.dag.graph import Node

_Place = tuple[int, int, Node]


class Turns:
    def __init__(self, most: int, most_by_category: Mapping[str, int]) -> None:
        self._most, self._most_by_category = most, most_by_category
        self._line: list[_Place] = []
        self._aside: defaultdict[str, list[_Place]] = defaultdict(list)  # while theirs is full
        self._by_category: Counter[str] = Counter()
        self._numbers = itertools.count()
        self.in_flight = 0

    def join(self, node: Node) -> None:
        heapq.heappush(self._line, (-node.priority, next(self._numbers), node))

    def next(self) -> Node | None:
        """It is then in flight."""
        while self._line and self.in_flight < self._most:
            *_, node = place = heapq.heappop(self._line)
            if self._by_category[node.category] < self._most_by_category.get(
                node.category, self._most
            ):
                self.take_off(node)
                return node
            heapq.heappush(self._aside[node.category], place)
        return None

    def take_off(self, node: Node) -> None:
        self.in_flight += 1
        self._by_category[node.category] += 1

    def land(self, node: Node) -> None:
        self.in_flight -= 1
        self._by_category[node.category] -= 1
        if aside := self._aside.get(node.category):
            heapq.heappush(self._line, heapq.heappop(aside))
