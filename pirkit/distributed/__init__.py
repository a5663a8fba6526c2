"""The MPI runtime. Only `launch` is imported with pirkit; the rest is, once a marked program compiles under mpiexec."""
