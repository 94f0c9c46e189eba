import runpy
from pathlib import Path

BENCHMARK = Path(__file__).parents[3] / "benchmarks/runner.py"


def test_every_request_ends_with_its_own_outcome():
    outcomes = runpy.run_path(str(BENCHMARK))["soak"](4000)
    assert outcomes.total() == 4000
    assert {"answered", "refused"} <= outcomes.keys()
    assert outcomes.keys() <= {"answered", "refused", "cancelled", "expired"}
