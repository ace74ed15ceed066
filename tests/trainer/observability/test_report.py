"""report.html, from made-up run folders, in a real browser."""

import json
import shutil
import subprocess
import sys

import pytest

from rlcore.errors import UserError
from tests.support.settings import settings_of
from tests.trainer.observability.test_detectors import SETTINGS, VALIDATION, sound_history
from trainer.checkpoints.run_layout import write_config
from trainer.observability.metrics_file import metrics_line
from trainer.report.page import write_report
from trainer.report.record import read_run, read_runs
from trainer.report.verdict import comparison, verdict

MARKUP = '</pre></svg><img src="http://127.0.0.1:9/x" onerror="alert(1)"><script>alert(2)</script>{{ 7 * 7 }}&amp;'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def make_run(folder, sick=False, steps=60, *overrides):
    folder.mkdir()
    write_config(folder, settings_of(*SETTINGS, *overrides))
    history = sound_history(steps=steps)
    for step, metrics in history:
        metrics |= {"timing_s/step": 4, "timing_s/gen": 3, "response_length/mean": 100 + step}
        if sick:
            metrics[f"reward/{MARKUP}/mean"] = 0
            if step > 40:
                metrics |= {"health/repetition_share": 0.6, "actor/entropy": float("nan")}
                metrics |= {VALIDATION: 0.3} if VALIDATION in metrics else {}
    (folder / "metrics.jsonl").write_text("".join(metrics_line(*entry) for entry in history))
    answers = [{"step": step, "text": MARKUP + "long" * 200, "score": 0, "cut_off": True} for step in (0, steps)]
    (folder / "answers.json").write_text(json.dumps([{"question": MARKUP, "expected": MARKUP, "answers": answers}]))
    row = {"index": 0, "place": MARKUP, "samples": 8, "question": MARKUP + "long" * 80, "expected": MARKUP}
    (folder / "unsolved.json").write_text(json.dumps({"sampled_rows": 9, "unsolved_rows": 2, "rows": [row]}))
    return folder


def test_the_verdict_gives_the_course_and_the_first_collapse(tmp_path):
    sound, sick = read_runs([make_run(tmp_path / "sound"), make_run(tmp_path / "sick", True)])
    assert "Over 60 steps the held-out reward went from 0." in verdict(sound) and "nothing wrong" in verdict(sound)
    assert "It collapsed at step 41: " in verdict(sick) and "Its best was 0.7" in verdict(sick)
    assert "dead_reward at step 20, validation_drop at step 45" in verdict(sick)
    assert comparison([sick, sound]).startswith("sound ends with the highest") and "beyond" in comparison([sick, sound])


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
@pytest.mark.parametrize("runs", [1, 2])
def test_the_page_is_quiet_and_readable_and_markup_stays_text(tmp_path, runs):
    sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright

    folders = [make_run(tmp_path / "<b>sick", True), make_run(tmp_path / "other", False, 45, "actor.optim.lr=0.1")]
    command = [sys.executable, "-m", "trainer.report", *folders[:runs]]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    report = (folders[0] if runs == 1 else tmp_path) / "report.html"
    assert f"The report is in {report}" in output and "<b>sick: Over 60 steps" in output

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        noise, requests = [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda message: noise.append(message))
        page.on("request", lambda request: requests.append(request.url))
        for width in (360, 1400):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(report.as_uri())
            page.screenshot(path=tmp_path / f"{width}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            sizes = "[...document.querySelectorAll('body *')].map(e => parseFloat(getComputedStyle(e).fontSize))"
            assert min(page.evaluate(sizes)) >= 12
            assert all(250 < plot.bounding_box()["width"] < 500 for plot in page.locator(".plot").all())
        assert not noise and set(requests) == {report.as_uri()}
        assert (
            page.locator("img, script").count() == 0 and page.locator("body > *").first.get_attribute("id") == "verdict"
        )
        for place in ("figcaption", ".finding", "h3", "pre", ".unsolved td"):
            assert any(MARKUP in text for text in page.locator(place).all_inner_texts()), place
        assert page.locator("figure").first.locator(".mark").count() == 3
        assert ("actor_rollout_ref.actor.optim.lr" in page.locator("td").all_inner_texts()) == (runs == 2)


def test_a_long_runs_page_is_small_and_keeps_a_spike(tmp_path):
    folder = make_run(tmp_path / "run", False, 1)
    lines = (metrics_line(step, {"actor/grad_norm": 900 if step == 7001 else 1}) for step in range(1, 10_001))
    (folder / "metrics.jsonl").write_text("".join(lines))
    write_report([read_run(folder)], folder / "report.html")
    page = (folder / "report.html").read_text()
    assert len(page) < 50_000 and "grad_spike at step 7,001" in page and ",10.0 " in page  # 900 on a scale to 1,000


@pytest.mark.parametrize("name", ["metrics.jsonl", "findings.jsonl", "answers.json", "unsolved.json", "config.yaml"])
def test_a_file_that_cannot_be_read_is_named(tmp_path, name):
    (make_run(tmp_path / "run") / name).write_bytes(b"\xff[nonsense\n")
    with pytest.raises(UserError, match=name):
        read_run(tmp_path / "run")
    with pytest.raises(UserError, match="not a run folder"):
        read_run(tmp_path)
