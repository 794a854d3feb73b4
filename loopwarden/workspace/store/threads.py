"""Making calls at the same time, where they mostly wait for the disk or for git."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_THREADS = 16


def side_by_side(function: Callable[[T], object], items: Sequence[T]) -> None:
    """An executor would refuse once the main thread has ended."""
    errors: list[Exception] = []

    def work(share: Sequence[T]) -> None:
        try:
            for item in share:
                function(item)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=[items[n::_THREADS]]) for n in range(len(items))[:_THREADS]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def both(first: Callable[[], T], second: Callable[[], U]) -> tuple[T, U]:
    results: dict[object, Any] = {}
    side_by_side(lambda call: results.update({call: call()}), [first, second])
    return results[first], results[second]
