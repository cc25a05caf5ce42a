"""Nested dissection, by METIS.

pymetis holds the GIL and sees no signal. So a large graph goes to a process that Ctrl-C can end,
which runs this file, and therefore it imports nothing of factree.
"""

import os
import pickle
import subprocess
import sys

import numpy as np
import pymetis
from numpy.typing import NDArray

_MOST_ITEMS_HERE = 500_000  # METIS takes about a microsecond for each


def _order(*arrays: NDArray[np.int32]) -> NDArray[np.int32]:
    start, items, sizes = (array.astype(pymetis.zero_copy_dtype()) for array in arrays)
    order = pymetis.nested_dissection(pymetis.CSRAdjacency(start, items), vweights=sizes)[0]
    return np.array(order, np.int32)


def nested_dissection(
    start: NDArray[np.int32], items: NDArray[np.int32], sizes: NDArray[np.int32]
) -> NDArray[np.int32]:
    """An elimination order, from the variables' lists of neighbours and their sizes."""
    if len(items) <= _MOST_ITEMS_HERE:
        return _order(start, items, sizes)
    done = subprocess.run(
        [sys.executable, "-P", __file__],
        input=pickle.dumps((start, items, sizes), pickle.HIGHEST_PROTOCOL),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # whether Ctrl-C ends it is for this process to say
    )
    if done.returncode:  # on a sound graph, METIS fails only for want of memory
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MemoryError(f"METIS ended with status {done.returncode}. {last_words}".strip())
    return np.frombuffer(done.stdout[-4 * len(sizes) :], np.int32)  # after any start-up's chatter


if __name__ == "__main__":
    sys.stdout.buffer.write(_order(*pickle.load(sys.stdin.buffer)).tobytes())
