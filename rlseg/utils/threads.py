"""Thread pool helpers."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Output = TypeVar("Output")


def count_usable_cores() -> int:
    """Returns the number of cores that this process may use, which a job scheduler can limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_with_prefetch(
    function: Callable[[Item], Output],
    items: Iterable[Item],
    prefetch_count: int,
    thread_count: int = 1,
) -> Iterator[Output]:
    """Yields `function(item)` in order, and computes up to `prefetch_count` results in advance."""
    futures = deque[Future[Output]]()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > prefetch_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
