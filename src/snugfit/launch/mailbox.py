"""The Ray actor that carries messages between the driver and its workers, and dies with it.

Calls block until there is a message, since polling would take CPU time from the workers.
"""

import asyncio
from typing import Any


class Mailbox:
    def __init__(self) -> None:
        self._messages: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()
        self._signal, self._is_signalled = 0, asyncio.Event()

    async def post(self, kind: str, content: Any = None) -> None:
        self._messages.put_nowait((kind, content))

    async def next_message(self) -> tuple[str, Any]:
        return await self._messages.get()

    async def signal(self, number: int) -> None:
        self._signal = number
        self._is_signalled.set()

    async def wait_for_signal(self) -> int:
        """Wait for a stop signal. Every caller gets it, since an elastic run replaces rank 0."""
        await self._is_signalled.wait()
        return self._signal

    async def wait_forever(self) -> None:
        await asyncio.Event().wait()
