"""Which ranks run on this machine, and so share its cache."""

import os

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def ranks_here(rank: int, ranks: int) -> range:
    """Launchers number a machine's ranks in a row. With no word from one, a rank is alone."""
    env = os.environ
    launchers = (
        ("WORLD_SIZE", env.get("LOCAL_WORLD_SIZE")),
        ("OMPI_COMM_WORLD_SIZE", env.get("OMPI_COMM_WORLD_LOCAL_SIZE")),
        ("SLURM_NTASKS", env.get("SLURM_NTASKS_PER_NODE")),
    )
    counts = [count for total, count in launchers if count and env.get(total) == str(ranks)]
    if counts and counts[0].isdigit():
        each = max(int(counts[0]), 1)
    else:
        each = ranks if env.get("MASTER_ADDR") in _LOOPBACK else 1
    first = rank - rank % each
    return range(first, min(first + each, ranks))
