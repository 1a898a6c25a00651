"""In CI, a test that skips for a missing package fails."""

import pytest

SKIPPING = {
    "test_at_collection": "import pytest; pytest.importorskip('absent')",
    "test_in_the_body": "import pytest\ndef test(): pytest.importorskip('absent')",
    "test_by_a_mark": "import pytest\n@pytest.mark.skipif(True, reason='needs an extra')\ndef test(): pass",
    "test_for_the_system": "import pytest\ndef test(): pytest.skip('needs Linux')",
}


@pytest.mark.parametrize(("ci", "outcomes"), [("true", {"failed": 1, "errors": 2, "skipped": 1}), ("", {"skipped": 4})])
def test_only_ci_fails_on_a_missing_package(pytester, monkeypatch, ci, outcomes):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(**SKIPPING)
    result = pytester.runpytest_subprocess("-p", "tests.support.skips", "--continue-on-collection-errors")
    result.assert_outcomes(**outcomes)
