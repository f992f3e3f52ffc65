"""Making one object for each key, however many threads ask for it first."""

from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")


def once(make: Callable[..., T]) -> Callable[..., T]:
    """Like `functools.cache`, which would give each thread in a race a result of its own."""
    made: dict[Hashable, T] = {}

    def get(*key: Hashable) -> T:
        return made[key] if key in made else made.setdefault(key, make(*key))

    return get
