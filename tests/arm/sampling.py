"""A pytest plugin that keeps a fixed sample of the tests, since emulation is over ten times slower."""

import re
import zlib

import pytest

# Of the tests whose id first matches a pattern, one in so many runs.
ONE_IN = {
    r"test_product_forms.*each_width": 1,
    r"native/test_(driver|memory)": 1,
    r"native/": 3,
    r"backend/": 20,
    r"rule_samples": 12,
}


def pytest_addoption(parser):
    parser.addoption("--thin", type=int, default=1, metavar="N", help="run an Nth of the usual sample")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """The peers are not installed there, so a file that imports one is skipped."""
    report = yield
    if report.failed and (lack := re.search("No module named '(torch|onnxruntime)'", str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, lack[0])
    return report


def is_sampled(name, thin):
    if "native/test_products" in name:  # what is written for each CPU
        return True
    if "a_fork_gets_its_own_workers" in name:  # QEMU 7 itself may abort when a fork of a threaded process starts one
        return False
    rate = next((rate for pattern, rate in ONE_IN.items() if re.search(pattern, name)), None)
    return rate is not None and zlib.crc32(name.encode()) % (rate * thin) == 0


def pytest_collection_modifyitems(config, items):
    is_kept = {item: is_sampled(item.nodeid, config.getoption("thin")) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not is_kept[item]])
    items[:] = [item for item in items if is_kept[item]]
