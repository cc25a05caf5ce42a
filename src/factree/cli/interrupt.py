"""Python sees Ctrl-C only between kernels, and one on a huge problem can take minutes."""

import os
import signal
import socket
import threading
import time

_PATIENCE = 0.8  # seconds
INTERRUPTED = 130


def end_soon_after_interrupt() -> None:
    """If Ctrl-C has not ended the process the ordinary way in time, end it from another thread."""
    ours, signals = socket.socketpair()
    signals.setblocking(False)
    signal.set_wakeup_fd(signals.detach())

    def watch() -> None:
        # MPI's ranks have another handler, and must end together.
        while not (
            ours.recv(1) == bytes([signal.SIGINT])
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            pass
        time.sleep(_PATIENCE)
        os._exit(INTERRUPTED)

    threading.Thread(target=watch, name="factree watch", daemon=True).start()
