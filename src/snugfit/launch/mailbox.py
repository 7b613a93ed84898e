"""The Ray actor between the calling process and its workers. It goes when that process does."""

from typing import Any


class Mailbox:
    def __init__(self) -> None:
        self._letters: list[tuple[str, Any]] = []
        self._signals: list[int] = []

    def post(self, kind: str, content: Any) -> None:
        self._letters.append((kind, content))

    def collect(self, signals: list[int]) -> list[tuple[str, Any]]:
        letters, self._letters, self._signals = self._letters, [], signals
        return letters

    def signals(self) -> list[int]:
        return self._signals
