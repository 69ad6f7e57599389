"""Reading the page as a user does."""


def rows(page, side):
    return page.locator(f"#{side} [role=option]")


def picture(page, selector):
    return page.locator(selector).evaluate("canvas => canvas.toDataURL()")


def tooltip(page, selector, *keys):
    page.locator(selector).scroll_into_view_if_needed()
    for key in keys:
        page.locator(selector).press(key)
    return page.locator("#tooltip").inner_text().splitlines()
