"""The actor through which the builds on one cluster share out their work. It is sent by value, so it imports little."""

import os
import threading
import time
from collections import deque

LEASE_SECONDS = 10.0
_IDLE_SECONDS = 60.0
_MOST_BYTES = 256 << 20


class Board:
    """Who is compiling each digest, and what was compiled lately. It is no cache: losing it costs repeated work."""

    def __init__(self) -> None:
        self._holders: dict[str, str] = {}
        self._heard: dict[str, float] = {}
        self._results: dict[str, tuple[float, bytes]] = {}
        self._order: deque[tuple[list[str], bytes]] = deque()
        self._bytes = 0
        self._last_call = time.monotonic()
        threading.Thread(target=self._retire_when_idle, daemon=True).start()

    def claim(self, build: str, age: float, digests: list[str]) -> tuple[list[str], list[bytes]]:
        """The digests that are now this build's, and the results that others have posted in its `age` seconds."""
        self.renew(build)
        now = self._last_call
        for silent in [holder for holder, heard in self._heard.items() if now - heard > LEASE_SECONDS]:
            self.release(silent)
        granted, results = [], {}
        for digest in digests:
            if (result := self._results.get(digest)) and result[0] >= now - age:
                results[id(result[1])] = result[1]
            elif self._holders.setdefault(digest, build) == build:
                granted.append(digest)
        return granted, list(results.values())

    def post(self, build: str, digests: list[str], result: bytes) -> None:
        """Offer one result for some digests, which are then free."""
        self.renew(build)
        for digest in digests:
            self._holders.pop(digest, None)
            self._results[digest] = self._last_call, result
        self._order.append((digests, result))
        self._bytes += len(result)
        while self._bytes > _MOST_BYTES:
            digests, result = self._order.popleft()
            self._bytes -= len(result)
            for digest in digests:
                if digest in self._results and self._results[digest][1] is result:
                    del self._results[digest]

    def renew(self, build: str) -> None:
        """Note that a build is alive."""
        self._heard[build] = self._last_call = time.monotonic()

    def release(self, build: str) -> None:
        """Free all that a build holds."""
        self._heard.pop(build, None)
        self._holders = {digest: holder for digest, holder in self._holders.items() if holder != build}

    def _retire_when_idle(self) -> None:
        """So that nothing stays on the cluster."""
        while time.monotonic() - self._last_call < _IDLE_SECONDS:
            time.sleep(1)
        os._exit(0)
