"""A process that compiles the kernel sources on its standard input, until that ends. It is run as a script."""

import importlib
import os
import pickle
import sys
import types
from pathlib import Path


def main() -> None:
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an import prints stays out of the answers
    sys.path[:] = pickle.load(requests)
    # The packages above are entered without running them: all of pirkit takes as long to import as numba does.
    for name, folder in zip(
        ("pirkit.backend.native", "pirkit.backend", "pirkit"), Path(__file__).parents, strict=False
    ):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    cache, compiler = (importlib.import_module(f"pirkit.backend.native.{name}") for name in ("cache", "compiler"))
    source = "def kernel(args, begin, end, scratch):\n    pass"  # its answer says that the process is ready
    while True:
        key = cache.key_of(source)
        pickle.dump((key, compiler.compile_kernel(source, cache.symbol_of(key))), answers)
        answers.flush()
        source = pickle.load(requests)


if __name__ == "__main__":
    main()
