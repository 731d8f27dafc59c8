"""What an MPI launcher tells a process, read without starting MPI."""

import os

_RANK = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


def launched_rank() -> int | None:
    """This process's rank, if mpiexec or srun started it."""
    return next((int(os.environ[name]) for name in _RANK if name in os.environ), None)
