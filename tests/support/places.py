"""Where the project, the real data and mpiexec are, and the environment of child processes."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("FACTREE_DATA", ROOT.parent / "shared" / "data"))
MPIEXEC = importlib.util.find_spec("mpi4py") and shutil.which(
    "mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
)

# Forcing OpenBLAS's kernel would slow the peers; Ceres is fastest with BLAS on one thread.
# An installed package has its bytecode, so the source tree must be allowed to keep its own.
_UNSET = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if name not in _UNSET},
    "OPENBLAS_NUM_THREADS": "1",
}
