"""Reading what a page in the browser shows."""

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


def chart(page, title):
    plot = page.locator(f'[data-chart="{title}"] .js-plotly-plot')
    plot.scroll_into_view_if_needed()
    return plot


def traces(page, title):
    return chart(page, title).evaluate("plot => plot.data.map(({name, x, y}) => ({name, x, y}))")


def in_view(page, title="Loss"):
    return chart(page, title).evaluate("plot => plot.layout.xaxis.range")


def until(page, condition):
    for _ in range(900):
        if condition():
            return
        page.wait_for_timeout(100)
    raise TimeoutError


def figure(page, name):
    return page.locator(f'[data-figure="{name}"] b').inner_text()
