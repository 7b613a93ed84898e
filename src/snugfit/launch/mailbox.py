"""The Ray actor between the calling process and its workers. It goes when that process does.

A call waits for news, since polling would take processor time from the workers.
"""

import asyncio
from typing import Any


class Mailbox:
    def __init__(self) -> None:
        self._letters: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()
        self._signals: asyncio.Queue[int] = asyncio.Queue()

    async def post(self, kind: str, content: Any = None) -> None:
        self._letters.put_nowait((kind, content))

    async def next_letter(self) -> tuple[str, Any]:
        return await self._letters.get()

    async def signal(self, number: int) -> None:
        self._signals.put_nowait(number)

    async def next_signal(self) -> int:
        return await self._signals.get()
