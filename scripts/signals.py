"""A command stops in the same clean way for SIGTERM, and for SIGHUP, as when ssh drops, as for Ctrl-C."""

import os
import signal
import sys
from typing import NoReturn

_STOPS = (signal.SIGTERM, signal.SIGHUP)


def stop_on_signals() -> None:
    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)


def _stop(number: int, _frame: object) -> NoReturn:
    for each in _STOPS:  # a shell passes on what the kernel has sent, and a second must not end the clean-up
        signal.signal(each, lambda *_: None)
    if number == signal.SIGHUP:
        for stream in (1, 2):
            try:
                os.write(stream, b"")
            except OSError:  # its terminal is gone
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    sys.exit(128 + number)
