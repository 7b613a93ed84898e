"""The Ray actor between the calling process and its workers. It goes when that process does.

A call waits for news, since polling would take processor time from the workers.
"""

import asyncio
from typing import Any


class Mailbox:
    def __init__(self) -> None:
        self._letters: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()
        self._signal, self._is_signalled = 0, asyncio.Event()

    async def post(self, kind: str, content: Any = None) -> None:
        self._letters.put_nowait((kind, content))

    async def next_letter(self) -> tuple[str, Any]:
        return await self._letters.get()

    async def signal(self, number: int) -> None:
        self._signal = number
        self._is_signalled.set()

    async def wait_for_signal(self) -> int:
        """Every caller hears it, since an elastic run has one rank 0 after another."""
        await self._is_signalled.wait()
        return self._signal

    async def wait_for_good(self) -> None:
        await asyncio.Event().wait()
