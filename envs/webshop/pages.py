"""The shop's pages, word for word as the original's text mode shows them."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stepcredit.envs.webshop.catalogue import Catalogue, Product

PER_PAGE = 10
BUY = "Buy Now"
_BACK, _PREVIOUS, _NEXT = "Back to Search", "< Prev", "Next >"
_TABS = ("Description", "Features", "Reviews")
_SEPARATOR = " [SEP] "


@dataclasses.dataclass(frozen=True)
class Place:
    """Where the shopper is. With no fields set, it is the search page.

    Attributes:
        results: The rows that the last search found.
        page: The page of those results, from 1.
        product: The product that is open.
        tab: The product's button that was pressed: a tab, or `BUY`.
        chosen: The value chosen for each of its options.
    """

    results: Sequence[int] | None = None
    page: int = 1
    product: Product | None = None
    tab: str | None = None
    chosen: Mapping[str, str] = dataclasses.field(default_factory=dict)


class Page(NamedTuple):
    """A page's text, and where a click on each of its lower-cased labels leads."""

    text: str
    links: dict[str, Place]


def render(place: Place, instruction: str, catalogue: Catalogue) -> Page:
    if place.results is None:
        return Page(_join(["WebShop", "Instruction:", instruction, "Search"]), {})
    if place.product is None:
        rows = place.results[(place.page - 1) * PER_PAGE : place.page * PER_PAGE]
        parts, links = _results(place, len(place.results), [catalogue[row] for row in rows])
    elif place.tab is None:
        parts, links = _item(place, place.product)
    else:
        parts, links = _tab(place, place.product)
    links = {label.lower(): target for label, target in {_BACK: Place(), **links}.items()}
    return Page(_join(["Instruction:", instruction, _BACK, *parts]), links)


def choices(product: Product) -> dict[str, str]:
    """The option that a click on each value sets: the last to offer it. Buttons come first."""
    taken = {label.lower() for label in (_BACK, _PREVIOUS, BUY, *_TABS, "Search", "")}
    offers = ((value, name) for name, values in product.options.items() for value in values)
    return {value: name for value, name in offers if value not in taken}


def receipt(product: Product, chosen: Mapping[str, str], score: float) -> str:
    """The last page. The original leaves most of its fields unfilled, and misspells one."""
    options = json.dumps(chosen, sort_keys=True).translate(
        {ord(c): f"\\u{ord(c):04x}" for c in "<>&'"}
    )
    return (
        "Thank you for shopping with us! [SEP] Your code: [SEP] None [SEP] (Paste it in your MTurk "
        f"interface.) [SEP] Purchased [SEP] asin [SEP] {product.asin} [SEP] options [SEP] {options}"
        " [SEP] attrs [SEP] None [SEP] category [SEP] None [SEP] query [SEP] None [SEP] product "
        "category [SEP] None [SEP] Target [SEP] asin [SEP] options [SEP] attrs [SEP] price upper "
        "[SEP] instuction text [SEP] category [SEP] product category [SEP] query [SEP] Goal [SEP] "
        f"None [SEP] Reward [SEP] Your score (min 0.0, max 1.0) [SEP] {score} [SEP] Reward Details "
        "[SEP] None"
    )


def _results(
    place: Place, total: int, products: Sequence[Product]
) -> tuple[list[str], dict[str, Place]]:
    links = {_PREVIOUS: replace(place, page=place.page - 1)} if place.page > 1 else {}
    links[_NEXT] = replace(place, page=place.page + 1)  # It is there past the last page too.
    parts = [f"Page {place.page} (Total results: {total})", *links]
    for product in products:
        parts += [product.asin, product.title, _price_tag(product)]
        links[product.asin] = replace(place, product=product)
    return parts, links


def _item(place: Place, product: Product) -> tuple[list[str], dict[str, Place]]:
    parts = [_PREVIOUS]
    for name, values in product.options.items():
        parts += [name, *values]
    parts += [product.title, f"Price: {_price_tag(product)}", "Rating: N.A.", *_TABS, BUY]
    links = {_PREVIOUS: Place(place.results, place.page)}
    links |= {tab: replace(place, tab=tab) for tab in (*_TABS, BUY)}
    for value, name in choices(product).items():
        links[value] = replace(place, chosen={**place.chosen, name: value})
    return parts, links


def _tab(place: Place, product: Product) -> tuple[list[str], dict[str, Place]]:
    # A bullet follows a space in the HTML, so an empty one still shows. There are no reviews.
    body = {"Description": [product.description], "Features": [f" {b}" for b in product.bullets]}
    return [_PREVIOUS, *body.get(str(place.tab), [])], {_PREVIOUS: replace(place, tab=None)}


def _price_tag(product: Product) -> str:
    return " to ".join(f"${price}" for price in product.prices)


def _join(parts: Iterable[str]) -> str:
    """Like the original's HTML parser, drops empty parts and blank ones with a line break."""
    shown = (part for part in parts if part.strip(" \t\r\n\f") or (part and "\n" not in part))
    return _SEPARATOR.join(part.strip() for part in shown)
