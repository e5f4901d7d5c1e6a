"""A pytest plugin that sorts the tests into three tiers: fast, `extensive` and `exhaustive`.

Most of the suite's time goes into building kernels. So the fast tier has each kind of check once or twice,
CI adds the `extensive` repeats, and only those that are least likely to fail alone are `exhaustive`.
"""

from collections import defaultdict

import pytest

SECOND_PAIRS = ("cpu", "npu1"), ("sim", "npu2")
FIRST_OF_A_KERNEL = 2  # In tests/operators nearly every set of parameters builds a kernel of its own.


def pytest_report_header(config):
    if config.getoption("--backend") == "npu":
        return 'On npu, only tests marked `hardware` run by default. -m "" runs all, on hundreds of xclbins.'


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    chosen, tests = config.getoption("--backend"), defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0], *_place(item)].append(item)
    for (_, *place), repeats in tests.items():
        if chosen == "npu":
            _mark([item for item in repeats if not item.get_closest_marker("hardware")], "extensive")
        else:
            _sort(repeats, place[0], is_second_pair=not chosen and tuple(place) in SECOND_PAIRS)


def _sort(repeats, backend, is_second_pair):
    """Mark the repeats of one test, on one back end and target."""
    later = [item for item in repeats if _is_a_variant(item, backend) or "smollm" in item.fixturenames]
    fast = [item for item in repeats if item not in later and not item.get_closest_marker("extensive")]
    fast = fast[: _most_fast(repeats[0])]
    extensive = [item for item in repeats if item not in fast]
    kept = extensive
    if is_second_pair:
        fast, kept = [], fast or extensive[:1]
    elif spread := repeats[0].get_closest_marker("spread"):
        count = min(spread.args[0], len(extensive))
        kept = [extensive[i * len(extensive) // count] for i in range(count)]
    _mark([item for item in repeats if item not in fast], "extensive")
    _mark([item for item in repeats if item not in fast and item not in kept], "exhaustive")


def _mark(items, name):
    for item in items:
        item.add_marker(name)


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _place(item):
    place = _parameters(item).get("place", _parameters(item))
    return place.get("backend"), place.get("target")


def _most_fast(item):
    if first := item.get_closest_marker("first"):
        return first.args[0]
    is_of_a_kernel = item.path.parent.name == "operators" and not {"operator", "point"} & {*_parameters(item)}
    return FIRST_OF_A_KERNEL if is_of_a_kernel else None


def _is_a_variant(item, backend):
    parameters = _parameters(item)
    if {"operator", "case"} <= parameters.keys():
        return parameters["case"] != parameters["operator"].cases[0]
    return backend == "sim" and item.get_closest_marker("variants")
