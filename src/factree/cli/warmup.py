"""`factree warmup`"""

import sys


def warmup() -> None:
    """Compile the kernels now, so that no later solve has to wait."""
    from factree.cli.warmup_jobs import warm_up

    print(warm_up(), file=sys.stderr)
