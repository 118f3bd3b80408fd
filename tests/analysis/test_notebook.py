import nbclient
import nbformat
import pytest

from dnspath.analysis.frames import load
from tests.analysis.folders import lookups, write_observation, write_run
from tests.support.tools import ROOT

EXAMPLE = ROOT / "results/example"


def execute():
    """The text that the notebook printed, and how many pictures it showed."""
    notebook = nbformat.read(ROOT / "notebooks/analysis.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(ROOT / "notebooks"), timeout=150)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return "".join(out.get("text", "") for out in outputs), sum("image/png" in out.get("data", {}) for out in outputs)


@pytest.mark.slow
def test_it_runs_on_the_example():
    text, pictures = execute()
    assert load(EXAMPLE).finding.headline in text
    assert pictures == 4 + len(load(EXAMPLE).pooled)


@pytest.mark.slow
def test_it_runs_on_a_sweep_with_no_capture(tmp_path, monkeypatch):
    for ndots, stalled in ((5, 90), (2, 0)):
        write_run(tmp_path, "mine", lookups(stalled=stalled), spec={"cell": {"ndots": ndots}})
    monkeypatch.setenv("DNSPATH_RESULTS", str(tmp_path))
    text, pictures = execute()
    assert "mine ndots=5 stalls" in text and pictures == 7


@pytest.mark.slow
def test_it_runs_on_an_observation(tmp_path, monkeypatch):
    monkeypatch.setenv("DNSPATH_RESULTS", str(write_observation(tmp_path).path))
    assert "no lookups were made" in execute()[0]
