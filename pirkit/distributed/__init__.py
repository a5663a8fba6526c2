"""The MPI runtime. It is imported only once a marked program compiles under mpiexec."""
