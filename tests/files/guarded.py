"""Loading a file that may be hostile."""

import resource
import signal

import pytest

import pirkit as pk

HANG_CPU_SECONDS = 60
HUGE_KIBIBYTES = 1 << 20
SCREENFUL = 10_000


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def refusal_of(path):
    """The message with which the file is refused, or None if it gives a valid program. Anything else fails."""
    before = _peak()
    previous = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("loading hangs"))
    signal.setitimer(signal.ITIMER_PROF, HANG_CPU_SECONDS)
    try:
        prog = pk.load(path)
    except pk.PirError as error:
        message = str(error)
        assert str(path) in message and len(message) < SCREENFUL
        assert not isinstance(error.__context__, MemoryError)
    else:
        pk.verify(prog)
        message = None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert _peak() - before < HUGE_KIBIBYTES
    return message
