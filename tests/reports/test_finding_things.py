"""Finding a step, a name or an element on the report, and not losing it again."""

import re
from importlib.util import find_spec

import numpy as np
import pytest

from replicasim import Options
from replicasim._passes.pipeline import compile_ir
from replicasim._reports.tiles import TileReport
from tests.reports.browsing import rows, tooltip
from tests.reports.pages import SMALL_TILES, look_alikes, page_of, spiked, varied
from tests.tiles.oracle import tile_of_each_element

if find_spec("playwright"):
    from playwright.sync_api import expect

SCREENS = [(1400, 900), (1120, 700), (800, 600), (360, 640), (640, 320)]
CHOSEN = "#after [aria-selected=true]"

# The middle of what is drawn in the colour of marks, in pixels.
MARK = """canvas => {
    const { width, height } = canvas;
    const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
    const isMark = (i) => [214, 0, 127].every((level, channel) => data[4 * i + channel] === level);
    const found = range(width * height).filter(isMark);
    const middle = (values) => (Math.min(...values) + Math.max(...values)) / 2;
    const [xs, ys] = [found.map((i) => i % width), found.map((i) => Math.floor(i / width))];
    return found.length ? { x: middle(xs) + 0.5, y: middle(ys) + 0.5 } : null;
}"""
# The letters of an element that are not cut off by any box around them.
LEGIBLE = """row => {
    const walker = document.createTreeWalker(row, NodeFilter.SHOW_TEXT);
    let seen = "";
    while (walker.nextNode()) {
        const node = walker.currentNode;
        let edge = innerWidth;
        for (let box = node.parentElement; box !== row; box = box.parentElement) {
            const ellipsis = box.scrollWidth > box.clientWidth ? 12 : 0;
            edge = Math.min(edge, box.getBoundingClientRect().right - ellipsis);
        }
        for (const at of range(node.length)) {
            const letter = new Range();
            letter.setStart(node, at);
            letter.setEnd(node, at + 1);
            if (letter.getBoundingClientRect().right <= edge + 0.5) seen += node.data[at];
        }
    }
    return seen;
}"""


@pytest.fixture(scope="module")
def spikes():
    """A page of 4,000 steps, and the steps of its higher and lower spike."""
    ir = spiked(4000, [2345, 1001])
    levels = TileReport(compile_ir(ir, Options())).memory[0].fullest_by_step
    return page_of(ir), len(levels), int(np.argmax(levels)), int(np.argmax(levels[:2000]))


@pytest.fixture(scope="module")
def alike():
    return page_of(look_alikes())


def resize(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    # The page redraws in the frame after the one that it is resized in.
    for _ in range(3):
        page.evaluate("new Promise(requestAnimationFrame)")


def mark(page, canvas):
    return page.locator(canvas).evaluate(MARK)


def under_the_mark(page, canvas):
    page.locator(canvas).hover(position=mark(page, canvas))
    return tooltip(page, canvas)[0]


def type_index(page, text):
    page.fill("#index", text)
    page.press("#index", "Enter")


def test_the_peak_step_and_the_fullest_tile_are_named_and_marked(page):
    report = TileReport(compile_ir(varied(), SMALL_TILES))
    for memory in report.memory:
        page.select_option("#ipu", index=memory.ipu)
        step = memory.peak_step
        name = f"Step {report.steps.index(step)}: {step.op.label} ({step.source})"
        expect(page.locator("#peak-step")).to_have_text(name)
        assert under_the_mark(page, "#timeline") == name
        assert under_the_mark(page, "#heat") == f"Tile {memory.fullest_tile}"
        page.click("#peak-step")
        expect(page.locator(f"{CHOSEN} .number")).to_have_text(str(report.steps.index(step)))


def test_pointing_near_a_spike_gives_the_spike(show, spikes):
    html, steps, *tops = spikes
    page = show(html)
    timeline = page.locator("#timeline")
    for screen in (1400, 900), (360, 640):
        resize(page, *screen)
        width = timeline.bounding_box()["width"] - 66
        for top in tops:
            for miss in (-2, 0, 2):
                timeline.hover(position={"x": 66 + width * top / steps + miss, "y": 90})
                assert tooltip(page, "#timeline")[0].startswith(f"Step {top}: mul")
    assert tooltip(page, "#timeline", "ArrowLeft")[0].startswith(f"Step {top - 1}: init")


def test_a_jump_from_the_chart_puts_the_step_on_screen(show, spikes):
    html, _, peak, _ = spikes
    page = show(html)
    on_top = """row => {
        const { x, top, bottom } = row.getBoundingClientRect();
        const shows = (y) => row.contains(document.elementFromPoint(x + 9, y));
        return shows(top + 1) && shows(bottom - 1);
    }"""
    for screen in SCREENS:
        resize(page, *screen)
        page.fill("#filter", "negate")
        page.locator("#timeline").click(position=mark(page, "#timeline"))
        expect(page.locator(f"{CHOSEN} .number")).to_have_text(str(peak))
        assert page.locator(CHOSEN).evaluate(on_top), screen
        for key in ("End", "Home"):
            page.keyboard.press(key)
            assert page.locator(CHOSEN).evaluate(on_top), (screen, key)


def test_the_chosen_step_outlasts_filters_and_resizing(show, spikes):
    html, _, peak, _ = spikes
    page = show(html)
    page.click("#peak-step")
    page.fill("#filter", "host")
    expect(page.locator("#step")).to_contain_text(f"Step {peak}: mul hidden by the filter")
    for change in (
        lambda: page.fill("#filter", "_out"),
        lambda: page.fill("#filter", ""),
        lambda: page.uncheck("#members"),
        lambda: resize(page, 1500, 900),
    ):
        change()
        expect(page.locator(f"{CHOSEN} .number")).to_have_text(str(peak))
        expect(page.locator("#before .linked")).to_contain_text("mul")
    expect(page.locator("#step")).not_to_contain_text("hidden")


def test_a_hidden_member_is_stood_for_by_its_call(page):
    page.check("#collectives")
    rows(page, "after").filter(has_text="second").click()
    page.uncheck("#members")
    expect(page.locator(CHOSEN)).to_contain_text("2 members")
    page.check("#members")
    expect(page.locator(CHOSEN)).to_contain_text("second")


def test_an_op_is_found_however_it_is_spelt(show, alike):
    page = show(alike)
    page.uncheck("#members")
    for words, matches in {
        "all-reduce all_reduce AllReduce": "3 before, 1 after",
        "reduce-scatter reduce_scatter ReduceScatter": "4 before, 4 after",
        "multi-replicated-all-reduce": "0 before, 1 after",
    }.items():
        for word in words.split():
            page.fill("#filter", f"{word} mean")
            expect(page.locator("#matches")).to_have_text(matches)


def test_a_reason_leads_to_the_other_step(show, alike):
    page = show(alike)
    page.check("#collectives")
    *_, other, _ = page.locator("#after .number").all_inner_texts()
    page.locator("#after").press("End")
    expect(page.locator("#step")).to_contain_text("(assignment 2 here, assignment 1 there)")
    expect(page.locator("#step")).to_contain_text("0, 1, 1, 0, 0, 1]")
    page.get_by_role("button", name=f"step {other}", exact=True).click()
    expect(page.locator(f"{CHOSEN} .number")).to_have_text(other)
    expect(page.locator("#grouping-cards")).to_contain_text("2 groups of 32, assignment 2")


def test_members_and_groupings_can_be_told_apart_on_any_screen(show, alike):
    page = show(alike)
    page.check("#collectives")
    wanted = ["10.", "11.", "12.", "2, size 16", "2, size 32", "assignment 1", "assignment 2"]
    for screen in SCREENS:
        resize(page, *screen)
        for side in ("before", "after"):
            seen = [row.evaluate(LEGIBLE) for row in rows(page, side).all()[-7:]]
            assert all(map(str.__contains__, seen, wanted)), (screen, seen)
            assert len(seen) == 7 and "reduce_scatter" in seen[-1], (screen, seen)


def test_enter_zooms_on_one_element_and_the_arrow_keys_go_on(show, alike):
    page = show(alike)
    expect(page.locator("#tensor-name")).to_have_text("wide")
    start = tooltip(page, "#by-tile", "End", "ArrowUp", "ArrowLeft")[0]
    row, column = map(int, re.findall(r"\d+", start))
    for _ in range(6):
        assert tooltip(page, "#by-tile", "Enter")[0] == start
    expect(page.locator("#zoom-in")).to_be_disabled()
    # Further than the window is wide or high.
    moved = tooltip(page, "#by-tile", *["ArrowLeft", "ArrowUp"] * 10)[0]
    assert moved == f"Element [{row - 10}, {column - 10}]"


def test_a_typed_index_of_any_rank_is_marked(show, alike):
    page = show(alike)
    type_index(page, "767, 3000")
    expect(page.locator("#marked")).to_contain_text("Element [767, 3000]")
    assert tooltip(page, "#by-shard", "ArrowLeft")[0] == "Element [767, 2999]"

    ir = look_alikes()
    (deep,) = [t for t in ir.main_graph.tensors if t.name == "deep"]
    tiles = tile_of_each_element(TileReport(compile_ir(ir, Options())).mapping(deep))
    page.select_option("#tensor", label="deep [2, 3, 40, 500]")
    assert mark(page, "#by-tile") is None
    for typed in ("1 1 17 333", "[1][-2][17][333]", "(1,1,17,-167)"):
        type_index(page, typed)
        name = "Element [1, 1, 17, 333]"
        expect(page.locator("#marked")).to_have_text(f"{name}: Tile {tiles[1, 1, 17, 333]}")
        assert under_the_mark(page, "#by-tile") == name
    page.click("#zoom-whole")
    expect(page.locator("#window")).to_contain_text("Sampled")
    assert under_the_mark(page, "#by-tile") == name


def test_an_index_that_names_no_element_is_refused(show, alike):
    page = show(alike)
    for typed, complaint in {
        "768, 0": "768 is outside axis 0, whose size is 768",
        "0, -3073": "-3073 is outside axis 1",
        "5": "takes 2 numbers, not 1",
        "1,024": "“024” is not an index",
        "1.5, 2": "“1.5” is not an index",
    }.items():
        type_index(page, "3, 4")
        type_index(page, typed)
        expect(page.locator("#marked")).to_contain_text(complaint)
        expect(page.locator("#index")).to_have_value(typed)
        assert mark(page, "#by-tile") is None
