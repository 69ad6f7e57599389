"""The predicted timeline and the memory split, in headless Chromium."""

import pytest

from replicasim._reports.page import render, tracks
from replicasim._support.words import byte_size
from tests.cost.programs import FREE_NETWORK, ideal, transformer
from tests.reports.browsing import picture, tooltip


@pytest.fixture(scope="module")
def pipeline():
    return transformer(layers=2, pp=2, global_batch=12)


def point(page, across, down):
    canvas = page.locator("#predicted")
    canvas.hover(position={"x": across * canvas.bounding_box()["width"], "y": down})
    return tooltip(page, "#predicted")


def test_the_timeline_names_its_spans_and_zooms_in_a_small_window(show, pipeline):
    page = show(render("model.py", "1", pipeline, FREE_NETWORK))
    page.set_viewport_size({"width": 800, "height": 600})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    # The first stage makes one forward pass and then another, and waits for a gradient.
    first, idle = point(page, 0.105, 35), point(page, 0.17, 35)
    assert first[0].startswith("matmul and") and first[-1] == "role 0 (replica 0)"
    assert idle[0] == "bubble"
    page.mouse.move(0, 0)
    whole = picture(page, "#predicted")
    tooltip(page, "#predicted", "+", "ArrowLeft")
    assert picture(page, "#predicted") != whole
    page.get_by_role("button", name="Whole step").click()
    assert picture(page, "#predicted") == whole


def test_the_page_gives_the_estimate_s_memory_and_verdict(show, pipeline):
    machine = ideal(memory_bytes=2**20, name="<b>tiny</b>")
    memory = pipeline.estimate(machine)["memory"]
    page = show(render("model.py", "1", pipeline, machine))
    rows = page.locator("#memory-split tr").all_inner_texts()
    assert [row.split("\t")[1] for row in rows] == [*map(byte_size, memory.values())][:4]
    assert "It does not fit, by" in page.locator(".verdict").inner_text()
    assert "2 x <b>tiny</b>" in page.locator("#estimate h2").inner_text()


def test_joining_short_spans_keeps_the_busy_time(pipeline, monkeypatch):
    forecast = tracks.Forecast(pipeline._program, ideal(), pipeline._about(), spans=10**6)
    full = tracks.timeline(forecast)
    monkeypatch.setattr(tracks, "PAGE_SPANS", 20)
    joined = tracks.timeline(forecast)
    for role, *drawn in zip(forecast.outcome.roles, full["roles"], joined["roles"], strict=True):
        assert len(drawn[1]["compute"]) < len(drawn[0]["compute"]) / 2
        for each in drawn:
            busy = sum(each["compute"][2::5]) / full["ticks"] * full["seconds"]
            assert busy == pytest.approx(role.compute, rel=1e-5)
