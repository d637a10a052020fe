"""Threads for parallel transfers, and threads that can be abandoned if a store hangs."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0))

_Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]
_idle = defaultdict[int, list[_Inbox]](list)
"""The idle threads by mount namespace, since a thread must see the same paths as its caller."""
os.register_at_fork(after_in_child=_idle.clear)


def share_out(tasks: Iterator[T], workers: list[Callable[[T], None]]) -> None:
    """Give each worker a thread, which draws tasks until they run out or one has failed.

    A task that is drawn is run, and none is still running when this returns or raises.
    """
    drawing = threading.Lock()
    errors: list[BaseException] = []

    def work(worker: Callable[[T], None]) -> None:
        try:
            while not errors:
                with drawing:
                    task = next(tasks, None)
                if task is None:
                    return
                worker(task)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(each,), name="transfer") for each in workers]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as error:
        errors.append(error)
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    if errors:
        raise errors[0]


def run_detached(call: Callable[[], T]) -> Future[T]:
    """Run a call that may hang on a daemon thread, which blocks neither other calls nor exit."""
    idle = _idle[Path("/proc/thread-self/ns/mnt").stat().st_ino]
    try:
        inbox = idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox, idle), name="store", daemon=True).start()
    future: Future[T] = Future()
    inbox.put((call, future))
    return future


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    while True:
        _fulfil(*inbox.get())
        idle.append(inbox)


def _fulfil(call: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
