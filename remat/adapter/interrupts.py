"""Runs an action on a thread that may never call remat again, since only its own thread can stop a profiler."""

import ctypes
import sys
import threading
import time
from collections.abc import Callable

from torch._dynamo.eval_frame import skip_code

from remat.adapter.dynamo import untraced

INTERVAL = 0.05  # The action runs about once in this many seconds.

# This has Python call a C function on the main thread, as it would a signal's handler, with no handler to install.
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_pending: set["Interrupts"] = set()  # This keeps the objects alive, since Python's queue holds no reference to them.


class Interrupts:
    """Calls `action` now and then on this thread, between any two bytecodes, until `cancel` is called there.

    A timer can interrupt only the main thread. Any other is interrupted as it calls a function.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self.action, self.latest, self.is_cancelled = untraced(action), time.monotonic(), False
        if threading.current_thread() is threading.main_thread():
            threading.Thread(target=self._run_timer, name="remat recorder", daemon=True).start()
        elif sys.getprofile() is None:
            sys.setprofile(self._on_call)

    def _run_timer(self) -> None:
        while not self.is_cancelled:  # A `threading.Event` has a lock, which a forked child could find taken.
            time.sleep(INTERVAL)
            if not (self.is_cancelled or self in _pending):
                _pending.add(self)
                if _add_pending_call(ctypes.pythonapi.PyObject_IsTrue, self):  # Python's queue is full.
                    _pending.remove(self)

    def __bool__(self) -> bool:
        """Run the action, when Python's pending call tests this object's truth.

        A callback made by ctypes would swallow a KeyboardInterrupt.
        """
        try:
            self.action()
        finally:
            _pending.discard(self)
        return False

    def _on_call(self, *_: object) -> None:
        if time.monotonic() > self.latest + INTERVAL:
            self.action()
            self.latest = time.monotonic()

    def cancel(self) -> None:
        self.is_cancelled = True
        if sys.getprofile() == self._on_call:
            sys.setprofile(None)


# The interrupted thread may be inside a compiled function, where Dynamo would compile these two methods.
skip_code(Interrupts.__bool__.__code__)
skip_code(Interrupts._on_call.__code__)
