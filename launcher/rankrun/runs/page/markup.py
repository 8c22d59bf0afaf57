"""Builds HTML so that text is escaped unless it was built here."""

import html

from rankrun.runs.wording import printable


class Markup(str):
    pass


def tag(name: str, *children: str, **attributes: str) -> Markup:
    """`name` may carry classes, as in "td.step.waiting". Empty attributes are left out."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(filter(None, classes)), **attributes}
    opening = "".join(f' {key}="{_escape(value)}"' for key, value in attributes.items() if value)
    return Markup(f"<{name}{opening}>{join(*children)}</{name}>")


def join(*children: str) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else _escape(child) for child in children))


def _escape(text: str) -> str:
    return html.escape(printable(text))
