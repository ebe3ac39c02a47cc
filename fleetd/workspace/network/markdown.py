"""A web page as Markdown. This runs in a helper process, because a page can be made to take very long."""

import warnings
from contextlib import suppress
from urllib.parse import urljoin

_NOT_CONTENT = "script, style, noscript, template, svg, iframe, nav, [hidden], [role=navigation], img[src^='data:']"


def to_markdown(html: bytes, charset: str | None, url: str) -> str:
    # Only the helper process pays for these imports.
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    with warnings.catch_warnings(action="ignore"):
        page = BeautifulSoup(html, "html.parser", from_encoding=charset)
    for element in page.select(_NOT_CONTENT):
        element.extract()
    for attribute in ("href", "src"):
        for element in page.select(f"[{attribute}]"):
            with suppress(ValueError):
                element[attribute] = urljoin(url, str(element[attribute]))
    # With a backslash in it, a secret would not be recognised and masked.
    converter = MarkdownConverter(heading_style="atx", bullets="-", escape_underscores=False, escape_asterisks=False)
    try:
        return str(converter.convert_soup(page)).strip()
    except RecursionError:
        return page.get_text("\n", strip=True)
