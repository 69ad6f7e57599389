from dataclasses import replace

from replicasim import planning
from tests.planning.support import ranking
from tests.reports.browsing import picture
from tests.reports.pages import MARKUP


def test_a_row_and_its_point_mark_each_other(show):
    found = ranking()
    page = show(found.as_html())
    assert page.locator(".trial").count() == len(found.ranked + found.misses)
    assert found.misses[0].reason in page.locator("#ranking").inner_text()
    plain = picture(page, "#plans")
    page.locator(".trial").first.focus()
    assert picture(page, "#plans") != plain
    page.locator(".trial").first.blur()

    # The tooltips that a pointer meets on its way over the whole drawing.
    met = page.locator("#plans").evaluate(
        """canvas => {
          const met = {};
          for (let offsetX = 0; offsetX < canvas.clientWidth; offsetX += 8)
            for (let offsetY = 0; offsetY < canvas.clientHeight; offsetY += 8) {
              canvas.onpointermove({ offsetX, offsetY });
              const row = document.querySelector(".trial.linked th");
              if (row) met[row.textContent] = document.getElementById("tooltip").textContent;
            }
          return met;
        }"""
    )
    assert met["1"].startswith(f"tp={found.best.plan.tp}, cp=1, pp={found.best.plan.pp}")
    assert "short. It holds" in met["Too large"]


def test_a_users_text_stays_text(show):
    failed = planning.Trial({MARKUP: MARKUP}, error=MARKUP)
    fitted = planning.Trial({MARKUP: MARKUP}, ranking().best.estimate)
    page = show(replace(ranking(), title=MARKUP, trials=[failed, fitted], coverage=None).as_html())
    assert page.locator("h1").text_content() == MARKUP
    assert page.locator(".finding p").last.text_content() == MARKUP
    assert page.locator(".trial td").first.text_content() == MARKUP
