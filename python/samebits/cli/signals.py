"""Treats SIGTERM and SIGHUP as Ctrl-C, and keeps all three from interrupting the saving of results."""

import signal
from types import FrameType, TracebackType
from typing import Any, Self


class Signals:
    """Within its block, the first of those signals raises KeyboardInterrupt. Later ones wait for `allow`."""

    def __init__(self) -> None:
        self.first = signal.SIGINT
        self._count = 0
        self._raised = False
        self._held = False
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # As under nohup.
                self._before[number] = signal.signal(number, self._receive)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        self._held = True

    def allow(self) -> bool:
        """Returns whether a signal has come that did not raise."""
        self._held = False
        return self._count > 0 and not self._raised

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        self._count += 1
        if self._count == 1:
            self.first = signal.Signals(number)
        if not self._held:
            self._held = self._raised = True
            raise KeyboardInterrupt
