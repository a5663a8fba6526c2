import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import pirkit as pk
from pir.composite import COMPOSITE_TABLE
from pir.tensor import FUNCTIONS

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Verify every kernel, and give the run a kernel cache of its own. Its workers and subprocesses inherit both."""
    os.environ["PIRKIT_VERIFY_KERNELS"] = "1"
    if not os.environ.get("PIRKIT_CACHE_DIR"):
        folder = os.environ["PIRKIT_CACHE_DIR"] = tempfile.mkdtemp(prefix="pirkit-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(params=["interpreter", "compiled"])
def run(request):
    """`run(prog, feed)`, once on the interpreter and once compiled."""
    if request.param == "interpreter":
        return lambda prog, feed=None: pk.interpret(prog, feed or {})
    return lambda prog, feed=None: pk.compile(prog)(feed or {})


@pytest.fixture
def scratch_rules():
    """Forget the rules that the test registers."""
    before = dict(COMPOSITE_TABLE)
    yield
    for name in COMPOSITE_TABLE.keys() - before.keys():
        FUNCTIONS.pop(name, None)
    COMPOSITE_TABLE.clear()
    COMPOSITE_TABLE.update(before)
    for composite in before.values():
        composite.traces.clear()
