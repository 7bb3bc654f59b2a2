"""Lets several processes prepare benchmarks at once, while each is timed on an idle machine.

Preparing is mostly compiling, which takes far longer than the timing does.
"""

import contextlib
import fcntl


class Turns:
    """Those who prepare share the lock `room`. Those who wait to time keep newcomers at `door`."""

    def __init__(self, folder):
        self.door, self.room = ((folder / name).open("w") for name in ("door", "room"))

    def enter(self):
        fcntl.flock(self.door, fcntl.LOCK_EX)
        fcntl.flock(self.room, fcntl.LOCK_SH)
        fcntl.flock(self.door, fcntl.LOCK_UN)

    def close(self):
        self.room.close()
        self.door.close()

    @contextlib.contextmanager
    def alone(self):
        fcntl.flock(self.room, fcntl.LOCK_UN)
        fcntl.flock(self.door, fcntl.LOCK_SH)
        fcntl.flock(self.room, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self.room, fcntl.LOCK_UN)
            fcntl.flock(self.door, fcntl.LOCK_UN)
            self.enter()
