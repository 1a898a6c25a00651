"""A pytest plugin: under CI=true a skip is a failure, since CI is meant to install whatever a test needs."""

import os

import pytest

# The only reasons that no installation can remove.
ALLOWED = (
    "the real public checkpoints in ../shared are absent",
    "no network namespace can be made here",
    "needs Linux",
)


def _fail_if_skipped(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        if not reason.removeprefix("Skipped: ").startswith(ALLOWED):
            report.outcome = "failed"
            report.longrepr = f"{path}:{line}: {reason}\nNo test may skip in CI. Install what it needs in the Makefile."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))
