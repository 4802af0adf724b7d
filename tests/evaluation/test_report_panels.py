import base64
import io
import subprocess
import sys

import pytest
from PIL import Image

from covey.evaluation.privacy import audit
from covey.evaluation.report.page import write_report
from covey.panels import Bars, Lines, Panel, Pictures, Table, by_round
from covey.tasks.classify.task import Classify
from covey.tasks.common.plugins import load_object
from support.logged_runs import LoggedRun
from support.pages import Page

NASTY = '"><script>alert(1)</script>'


@pytest.fixture
def page_with(tmp_path, monkeypatch):
    def make(panels=lambda task, run: (), **settings):
        monkeypatch.setattr(Classify, "panels", panels)
        run = LoggedRun.make(tmp_path / "run", **settings).play("a", (1, 2))
        return Page(write_report([run.path])[0])

    return make


def test_every_kind_of_figure_is_drawn_with_its_text_as_text(page_with):
    Image.new("RGB", (2, 2)).save(png := io.BytesIO(), "png")

    def panels(task, run):
        lines = Lines(NASTY, {NASTY: by_round(run, "training", "loss")["a"]}, (NASTY, 0.1))
        table, bars = Table(NASTY, [NASTY, "n"], [[NASTY, 1 / 3], ["b", None]]), Bars(NASTY, {NASTY: -2, "b": None})
        return [Panel(NASTY, NASTY, [table, lines, bars, Pictures(NASTY, {NASTY: png.getvalue()})])]

    page = page_with(panels)
    assert not page.find("script") and "0.3333" in page.texts
    assert {f"{NASTY}: 0.5000 in round 2", f"{NASTY}: -2.0000"} <= set(page.tips("c0"))
    (image,) = page.find("img")
    assert image["alt"] == NASTY and base64.b64decode(image["src"].partition(",")[2]) == png.getvalue()


@pytest.mark.parametrize(
    ("figure", "why"),
    [
        (lambda run: run.model(run.finished_node()), "no honest node has a model"),
        (lambda run: run.data("a"), "gone.npz"),
        (lambda run: Pictures("", {"crop": b"<svg/>"}), "Pictures of PNG bytes"),
        (lambda run: Table("short", ["x", "y"], [[1]]), "should have 2 cells"),
    ],
)
def test_a_panel_that_cannot_be_made_costs_one_line(page_with, figure, why):
    def panels(task, run):
        yield Panel("Kept")
        yield Panel("Lost", "", [figure(run)])

    page = page_with(panels, data="gone.npz")
    assert {"Kept", "Panels of the task are missing", "Settings"} <= set(page.texts) and "Lost" not in page.texts
    assert why in page.text


def test_a_users_method_adds_panels_and_a_missing_file_is_named(page_with, tmp_path):
    (tmp_path / "panelled.py").write_text(
        "from covey.methods.base import Method\nfrom covey.panels import Panel\n"
        "class Mine(Method):\n    def panels(self, run):\n        yield Panel('Mine')\n        yield 1 / 0\n"
    )
    load_object(f"{tmp_path}/panelled.py:Mine")  # as the run did
    page = page_with(method=f"{tmp_path}/panelled.py:Mine", task=f"{tmp_path}/moved.py:Task")
    assert "Mine" in page.texts and "moved.py: no such file" in page.text
    assert 'panelled.py", line 6' in page.text


def test_an_audit_in_the_summary_adds_its_panels(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "panels", lambda audit: [Panel(f"Audit of {audit['records']} records")])
    run = LoggedRun.make(tmp_path / "run")
    run.summary_file.write_text('{"privacy": {"records": 12}}')
    assert "Audit of 12 records" in Page(write_report([run.path])[0]).texts
    run.summary_file.write_text('{"rounds": 1, "privacy": {"records": 12}}')  # from before the run was extended
    assert "Audit of 12 records" not in Page(write_report([run.path])[0]).texts


def test_a_run_without_panels_is_reported_without_torch(workplace):
    workplace("run --nodes 2 --rounds 1 --epochs 0 --out run")
    report = "from covey.api import load; load('run').report(); import sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", report], cwd=workplace.folder).returncode == 0


def test_a_report_runs_no_code_that_only_the_run_folder_asks_for(workplace):
    workplace.toy("--rounds 1").wait()
    (workplace.folder / "stranger.py").write_text("open('ran', 'w')\n")
    config = workplace.run().config_file
    config.write_text(config.read_text().replace('method = "fedavg"', 'method = "stranger.py:Method"'))
    for log in workplace.run().path.glob("nodes/*/events.jsonl"):
        log.write_text(log.read_text().replace('"panels":false', '"panels":true'))
    workplace("report run")
    assert "stranger.py was not run" in (workplace.folder / "run" / "report.html").read_text()
    assert not (workplace.folder / "ran").exists()
