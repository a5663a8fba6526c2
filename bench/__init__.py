"""pirkit's speed beside its peers': run `python -m bench --help`.

Each module here lists its `CASES`. It imports a library only inside that library's setup, so that a worker process
holds just the one that it times.
"""
