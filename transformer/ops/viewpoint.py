"""A device's place on the mesh, which remembers all that was asked about it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

from shardwright.sharding.mesh import Place

T = TypeVar("T")


def _coordinate(axis: str, place: Place) -> int:
    return place[axis]


class Viewpoint(Mapping[str, int]):
    """What is built from these answers alone is also right for each device that `agrees`.

    Reading a coordinate is a question too. `ask` is only the narrower one: devices along an axis
    never have the same coordinate, but mostly have shares of the same length.
    """

    def __init__(self, place: Place) -> None:
        self._place = place
        self._answers: dict[tuple[Callable[..., Any], tuple[Hashable, ...]], Any] = {}

    def ask(self, question: Callable[..., T], *subjects: Hashable) -> T:
        """`question(*subjects, place)`, which must depend on nothing else."""
        if (key := (question, subjects)) not in self._answers:
            self._answers[key] = question(*subjects, self._place)
        answer: T = self._answers[key]
        return answer

    def agrees(self, place: Place) -> bool:
        """Whether a device there would have given the same answers so far."""
        answers = self._answers.items()
        return all(question(*subjects, place) == known for (question, subjects), known in answers)

    def __getitem__(self, axis: str) -> int:
        return self.ask(_coordinate, axis)

    def __iter__(self) -> Iterator[str]:
        return iter(self._place)

    def __len__(self) -> int:
        return len(self._place)
