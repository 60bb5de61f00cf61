"""Calls that can block for ever, such as a lookup in a dead DNS server or a stat on a dead mount."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def in_thread(call: Callable[[], T]) -> Future[T]:
    """Starts `call` in a daemon thread, since Python would wait for an executor's thread at exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as problem:
            future.set_exception(problem)

    threading.Thread(target=work, daemon=True).start()
    return future


async def bounded(call: Callable[[], T], timeout: float | None, otherwise: U) -> T | U:
    """Returns what `call` returns, or `otherwise` after `timeout` seconds. The call then goes on in its thread."""
    try:
        return await asyncio.wait_for(asyncio.wrap_future(in_thread(call)), timeout)
    except TimeoutError:
        return otherwise
