"""Signal handlers as the system has them. Python knows only those that were set through it."""

import ctypes
import os

_process = ctypes.PyDLL(None)
_address_of_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", _process))
# Larger than a `struct sigaction` on any system.
_ACTION_BYTES = 256


class NativeHandler:
    """A signal's disposition at the time when this object is made."""

    def __init__(self, number: int) -> None:
        self._number, self._address = number, _address_of_handler(number)
        self._action = ctypes.create_string_buffer(_ACTION_BYTES)
        _process.sigaction(number, None, self._action)

    def library(self) -> str | None:
        """None for the default action. Otherwise the name of any file with the handler's code."""
        if self._address is None:
            return None
        info = (ctypes.c_char_p * 4)()  # a `Dl_info`, which starts with the file's path
        _process.dladdr(ctypes.c_void_p(self._address), info)
        return os.path.basename(os.fsdecode(info[0] or b""))

    def restore(self) -> None:
        _process.sigaction(self._number, self._action, None)
