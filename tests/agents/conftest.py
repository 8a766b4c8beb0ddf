"""Real agents take seconds of CPU time to start, so most cases run only with --every-cell."""


def pytest_addoption(parser):
    parser.addoption("--every-cell", action="store_true", help="measure every agent on every fault and route")


def pytest_configure(config):
    config.addinivalue_line("markers", "every_cell: runs only with --every-cell")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("every_cell"):
        items[:] = [item for item in items if not item.get_closest_marker("every_cell")]
