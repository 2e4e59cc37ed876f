"""The templates of the package `catalog`, which escape every value."""

from typing import Any

import jinja2

from catalog.cards.pictures import Picture

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("catalog", "."),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.tests["picture"] = lambda value: isinstance(value, Picture)


def html_of(macro: str, *arguments: Any) -> str:
    """By a macro of cards.html."""
    return str(getattr(TEMPLATES.get_template("cards/cards.html").module, macro)(*arguments))
