"""Each kernel is built anew for each back end and target, so the widest tests take two of the four pairs."""

from iron.backends import default_target


def pytest_generate_tests(metafunc):
    """`place` is like `on`. With `--backend` it covers both targets on that back end."""
    if "place" not in metafunc.fixturenames:
        return
    chosen = metafunc.config.getoption("--backend")
    if chosen == "npu":
        pairs = [(chosen, default_target())]
    else:
        pairs = [(chosen or "cpu", "npu2"), (chosen or "sim", "npu1")]
    places = [{"backend": backend, "target": target} for backend, target in pairs]
    metafunc.parametrize("place", places, ids=["-".join(pair) for pair in pairs])
