"""Each section of the report, in a browser."""

import re
from importlib.util import find_spec

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from replicasim._reports.tiles import TileReport
from replicasim._support.words import byte_size
from replicasim._tiles import Reorder, blocks, columns, linear
from tests.harness import store
from tests.reports.browsing import picture, rows, tooltip
from tests.reports.pages import MARKUP, SMALL_TILES, chain, load, page_of, varied
from tests.tiles.oracle import shard_of_each_element, tile_of_each_element

if find_spec("playwright"):
    from playwright.sync_api import expect


def test_it_opens_with_a_summary(page):
    for text in ("1 fault", "4 before merging", "does not fit", "Estimated time"):
        expect(page.locator(".cards")).to_contain_text(text)
    expect(page.locator("#estimate h2")).to_contain_text("not measured")
    for link in page.locator("nav a, .cards a").all():
        link.click()
        expect(page.locator(link.get_attribute("href"))).to_be_in_viewport()


def test_the_policy_stops_a_script_that_is_not_the_pages_own(browser):
    with browser.new_page(offline=True) as page:
        page.set_content(page_of(chain(3)) + "<script>document.title = 'ran'</script>")
        assert page.title() == "model.py · replicasim report"
        expect(rows(page, "after")).to_have_count(3)


def test_a_name_shows_as_text(page):
    page.fill("#filter", MARKUP)
    rows(page, "after").first.click()
    page.fill("#tensor-filter", MARKUP)
    for place in ("h1", "#findings", "#after", "#step", "#tensor", "#tensor-name"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert page.locator("b", has_text=re.compile("^x")).count() == 0


def test_the_schedule_is_filtered(page):
    page.check("#collectives")
    expect(page.locator("#matches")).to_have_text("4 before, 3 after")
    expect(rows(page, "after")).to_have_count(5)
    page.uncheck("#members")
    expect(rows(page, "after")).to_have_count(3)
    page.check("#members")
    page.fill("#filter", "SECOND reduce")
    expect(rows(page, "before")).to_have_text([re.compile(r"replicated_all_reduce.*24 B.*\.py:\d")])
    expect(rows(page, "after")).to_contain_text(["MultiReplicatedAllReduce", "second"])
    page.fill("#filter", "no such thing")
    page.locator("#after").press("ArrowDown")
    expect(page.locator("#after")).to_have_text("No steps to show")


def test_a_step_is_marked_in_both_schedules_and_explained(page):
    page.check("#collectives")
    page.locator("#after").press("End")
    expect(page.locator("#step")).to_contain_text("their groupings differ (stride 2, size 2 here")
    expect(page.locator("#before .linked")).to_contain_text(["third"])
    rows(page, "after").filter(has_text="2 members").click()
    expect(page.locator("#before .linked")).to_contain_text(["first", "second"])
    rows(page, "before").filter(has_text="second").click()
    expect(page.locator("#step")).to_contain_text("merged into step")


@pytest.mark.parametrize("replicas", [8, 4096])
def test_a_replica_picks_out_its_group(show, replicas):
    page = show(page_of(varied(replicas)))
    grid = "#grouping-cards canvas[aria-label$='stride 2']"
    plain = picture(page, grid)
    last = replicas - 1
    group = f"Group {replicas // 2 - 1}: {last - 2}, {last}"
    assert tooltip(page, grid, "End") == [f"Replica {last}", group]
    assert picture(page, grid) != plain
    page.locator(grid).hover(position={"x": 1, "y": 1})
    assert tooltip(page, grid) == ["Replica 0", "Group 0: 0, 2"]


def test_the_heat_map_shows_each_ipu(page):
    memory = TileReport(compile_ir(varied(), SMALL_TILES)).memory
    expect(page.locator("#fit")).to_have_text("Does not fit on 12 tiles")
    expect(page.locator("#live")).to_contain_text("large")
    for ipu in (0, 1):
        page.select_option("#ipu", index=ipu)
        tile, peak = tooltip(page, "#heat", "Home", "ArrowRight")
        assert tile == "Tile 1"
        assert peak.startswith(f"Peak {byte_size(memory[ipu].peak[1])},")


def test_memory_is_scaled_to_its_peak_or_to_capacity(show):
    page = show(page_of(chain(5)))
    at_peak = [picture(page, canvas) for canvas in ("#heat", "#timeline")]
    page.get_by_role("radio", name="Peak").press("ArrowLeft")
    expect(page.locator("#heat-legend")).to_contain_text("624.0 KiB, the capacity")
    assert not set(at_peak) & {picture(page, canvas) for canvas in ("#heat", "#timeline")}


def test_the_timeline_reads_each_step_and_leads_to_it(page):
    report = TileReport(compile_ir(varied(), SMALL_TILES))
    page.select_option("#ipu", index=0)
    for index, step in enumerate(report.steps):
        name, _, total = tooltip(page, "#timeline", "ArrowRight" if index else "Home")
        assert name == f"Step {index}: {step.op.label} ({step.source})"
        assert total == f"All tiles: {byte_size(report.memory[0].total_by_step[index])}"
    page.locator("#timeline").press("Enter")
    expect(page.locator("#after [aria-selected=true] > :first-child")).to_have_text(str(index))
    expect(page.locator("#after [aria-selected=true]")).to_be_in_viewport()


def test_a_tensor_is_drawn_by_tile_and_by_shard(page):
    ir = varied()
    compiled = compile_ir(ir, SMALL_TILES)
    (weight,) = [t for t in ir.main_graph.tensors if t.name == "weight"]
    reorder = compiled.bundle[weight].reorder
    tiles, shards = tile_of_each_element(reorder.mapping), shard_of_each_element(reorder)
    assert tooltip(page, "#by-shard", "End", "ArrowUp") == [
        "Element [48, 40]",
        f"Tile {tiles[48, 40]}, shard {shards[48, 40]}",
    ]
    expect(page.locator("#shard-legend")).to_contain_text("shard 7")


def test_a_large_tensor_is_windowed_or_sampled_and_says_so(page):
    window = page.locator("#window")
    page.select_option("#tensor", label="large [400, 300]")
    expect(window).to_contain_text("A window: rows 0 to 127 of 400")
    expect(page.locator("#by-shard")).to_be_hidden()
    page.click("#zoom-whole")
    expect(window).to_contain_text("The whole tensor, 120,000 elements. Sampled: 1 row in 3")
    page.click("#zoom-in")
    expect(window).to_contain_text("rows 100 to 299 of 400")
    page.click("#zoom-out")
    expect(window).to_contain_text("The whole tensor")
    page.locator("#by-tile").click(position={"x": 1, "y": 1})
    expect(window).to_contain_text("rows 0 to 99 of 400, columns 0 to 99 of 300")


def test_the_page_places_every_element_as_the_simulator_does(page):
    every = """([pieces, firstTile, tiles, size, shards]) => {
        const layout = new Layout(pieces, firstTile, tiles);
        return range(size).map((index) => [layout.tileOf(index), layout.shardOf(index, shards)]);
    }"""
    rng = np.random.default_rng(0)
    for _ in range(20):
        shape = tuple(rng.integers(2, 14, 3).tolist())
        target = rs.Target(tiles=int(rng.integers(1, 30)))
        made = [layout(shape, 4, target, 5) for layout in (linear, blocks)]
        made.append(columns(shape, 4, target, 3, axis=1))
        views = [view for m in made for view in (m, m.transpose((2, 0, 1)), m[::-1, 1::2])]
        for mapping in filter(None, views):
            reorder = Reorder(mapping, int(rng.integers(1, 12)))
            wanted = np.stack([tile_of_each_element(mapping), shard_of_each_element(reorder)], -1)
            pieces = [[p.start, p.tile, list(map(list, p.loops))] for p in mapping._cover.pieces]
            given = [pieces, mapping._first_tile, target.tiles, wanted.size // 2, reorder.shards]
            assert page.evaluate(every, given) == wanted.reshape(-1, 2).tolist()


def test_scalars_empty_tensors_loops_and_a_program_without_steps_are_shown(show):
    ir = rs.Ir()
    with ir.main_graph:
        x = load((), "lone")
        store(ops.repeat(ir.create_graph(lambda t: -t, x), 3, x)[0])
        store(load((0, 3), "hollow"))
    page = show(page_of(ir))
    expect(page.locator("#after")).to_contain_text("repeat \N{MULTIPLICATION SIGN} 3")
    for name, count in (("lone", "1 element"), ("hollow", "0 elements")):
        page.fill("#tensor-filter", name)
        page.locator("#by-tile").press("End")
        expect(page.locator("#window")).to_contain_text(count)

    ir = rs.Ir()
    with ir.main_graph:
        ops.relu(rs.constant(1.0))
    page = show(page_of(ir))
    expect(page.locator("#after")).to_have_text("No steps to show")
    assert tooltip(page, "#timeline", "End")[0] == "No steps"


def test_the_theme_follows_the_system_or_the_reader(page):
    light = picture(page, "#timeline")
    page.select_option("#theme", label="Dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")
    assert picture(page, "#timeline") != light
    page.select_option("#theme", label="Auto")
    assert picture(page, "#timeline") == light
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")


def test_it_fits_a_phone_even_after_having_no_room(page):
    page.set_viewport_size({"width": 1, "height": 700})
    expect(page.locator("#timeline")).to_have_css("width", "200px")
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator("html")).to_have_js_property("scrollWidth", 360)


def test_100_000_steps_load_and_scroll_to_the_last(show):
    page = show(page_of(chain(100_000)))
    page.locator("#after").hover()
    page.mouse.wheel(0, 10**7)
    expect(rows(page, "after").last).to_contain_text("99999host_store")
    page.locator("#before").press("End")
    expect(page.locator("#before [aria-selected=true]")).to_contain_text("99999host_store")
    assert page.locator(".row").count() < 50
    page.fill("#filter", "host_")
    expect(rows(page, "after")).to_have_count(2)
