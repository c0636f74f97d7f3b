"""Running tasks with progress reports, in this process or on any `concurrent.futures.Executor`."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait

from loky import ProcessPoolExecutor

from gapmed_bayes.core.jit import get_thread_count

Progress = Callable[[str, float], None]


def ignore_progress(stage: str, fraction_done: float) -> None:
    """Discard a progress report. This is the `Progress` that shows nothing."""


def scale_progress(progress: Progress, index: int, part_count: int) -> Progress:
    """Return the `Progress` of part `index` of a task that has `part_count` equal parts."""
    return lambda stage, fraction_done: progress(stage, (index + fraction_done) / part_count)


def iter_completed[T, R](
    function: Callable[[T], R], items: Sequence[T], executor: Executor | None, progress: Progress, stage: str
) -> Iterator[tuple[int, R]]:
    """Yield each item's index and result as it completes. Without `executor`, items run in order in this process."""
    progress(stage, 0)
    futures = {executor.submit(function, item): index for index, item in enumerate(items)} if executor else {}
    results = (
        ((futures[each], each.result()) for each in as_completed(futures))
        if executor
        else enumerate(map(function, items))
    )
    try:
        for completed_count, result in enumerate(results, start=1):
            yield result
            progress(stage, completed_count / len(items))
    finally:
        for future in futures:
            future.cancel()


def map_tasks[T, R](
    function: Callable[[T], R], items: Sequence[T], executor: Executor | None, progress: Progress, stage: str
) -> list[R]:
    """Return `function(item)` for each of `items` in order, computed on `executor` if one is given."""
    results = dict(iter_completed(function, items, executor, progress, stage))
    return [results[index] for index in range(len(items))]


@contextmanager
def open_process_pool() -> Iterator[Executor]:
    """Yield a pool with one single-threaded process for each core.

    loky's processes need no `if __name__ == "__main__"` guard in the user's script.
    """
    parent_pipe, write_end = Pipe(duplex=False)
    environment = {"NUMBA_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with parent_pipe, write_end:
        pool = ProcessPoolExecutor(
            get_thread_count(), timeout=60, env=environment, initializer=_exit_with_parent, initargs=(parent_pipe,)
        )
        try:
            yield pool
        finally:
            pool.shutdown(kill_workers=True)


def _exit_with_parent(parent_pipe: Connection) -> None:
    """Exit this worker when its parent exits. A killed parent runs no code, but its end of the pipe still closes."""

    def wait_for_parent() -> None:
        wait([parent_pipe])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent handles it
    threading.Thread(target=wait_for_parent, daemon=True).start()
