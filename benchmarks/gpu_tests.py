"""For gpu.py: pytest, which here prints each failure as it comes, so that a time limit loses none."""

import sys

import pytest


class Prompt:
    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)

    pytest_collectreport = pytest_runtest_logreport


if __name__ == "__main__":
    del sys.path[0]  # the benchmarks' names must not hide the tests' modules
    sys.exit(pytest.main(["--no-summary", *sys.argv[1:]], [Prompt()]))
