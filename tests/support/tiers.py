"""A pytest plugin that marks tests `extensive`, beside those that say so themselves.

Most of the suite's time goes into building kernels, so the fast suite leaves out those that are least likely
to fail alone.
"""

from collections import Counter

import pytest

SECOND_PAIRS = ("cpu", "npu1"), ("sim", "npu2")


def pytest_report_header(config):
    if config.getoption("--backend") == "npu":
        return 'On npu, only tests marked `hardware` run by default. -m "" runs all, on hundreds of xclbins.'


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    chosen, kept = config.getoption("--backend"), Counter()
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        place = params.get("place", params)
        backend, first = place.get("backend"), item.get_closest_marker("first")
        test = item.nodeid.partition("[")[0], backend
        if chosen == "npu":
            extensive = not item.get_closest_marker("hardware")
        else:
            extensive = (
                "smollm" in item.fixturenames
                or (first and kept[test] >= first.args[0])
                or (not chosen and (backend, place.get("target")) in SECOND_PAIRS)
                or (not chosen and backend == "sim" and _is_a_variant(item, params))
            )
        if extensive:
            item.add_marker(pytest.mark.extensive)
        else:
            kept[test] += 1


def _is_a_variant(item, params):
    from support.registry import leading_cases

    if {"operator", "case"} <= params.keys():
        return params["case"] not in leading_cases(params["operator"])
    return item.get_closest_marker("variants")
