"""WebShop's score for a purchase. docs/webshop.md says where it differs from the original's."""

from collections.abc import Iterable

from rapidfuzz import fuzz, utils

from ..bm25 import words
from .shop import Goal, Product

# The benchmark's colour names. An option is normalised to the first name that it contains.
COLOURS = """
    alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown
    burgundy camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee
    cognac copper coral cranberry cream crystal dark denim eggplant elephant espresso fuchsia gold
    granite grape graphite grass gray green grey heather indigo ivory ivy khaki lavender lemon
    leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom
    mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal
    rust sand sapphire seashell silver skull slate steel stone stonewash sunflower tan taupe teal
    tiger turquoise violet walnut wheat white wine yellow
""".split()
LATIN_1 = dict.fromkeys(range(128, 256))  # the original's matcher deletes these characters


def alike(a: str, b: str) -> bool:
    a, b = a.translate(LATIN_1), b.translate(LATIN_1)
    return round(fuzz.token_set_ratio(a, b, processor=utils.default_process)) > 85


def plain_colour(value: str) -> str:
    return next((colour for colour in COLOURS if colour in value), value)


def has_attribute(product: Product, attribute: str) -> bool:
    texts = (product.title, " ".join(product.bullets), product.description)
    listed = any(alike(own, attribute) for own in product.attributes)
    return listed or any(attribute in text.lower() for text in texts)


def meets_option(chosen: str, name: str, value: str) -> bool:
    # For a named option, the original normalises only the chosen colour ("228black" to "black"), so
    # it can reject the exact value requested. We match in the same way, but accept an exact value.
    wanted = f"{name} {value}" if name and value not in COLOURS else plain_colour(value)
    return chosen == value or alike(plain_colour(chosen), wanted)


def type_match(product: Product, target: Product) -> float:
    """Score the product type by title overlap. The original compares nouns; we compare words."""
    bought, wanted = words(product.title), words(target.title)
    overlap = len(set(bought) & set(wanted)) / len(wanted) if wanted else 0.2
    if overlap < 0.1:
        return 0.1 if overlap else 0.0
    related = product.query == target.query or len(product.categories & target.categories) >= 2
    return 1.0 if related or overlap > 0.2 else 0.5


def score(product: Product, chosen: Iterable[str], goal: Goal) -> float:
    """Return the fraction of attributes, options and price cap met, times the type match."""
    values = list(chosen)
    met = [
        *(has_attribute(product, attribute) for attribute in goal.attributes),
        *(any(meets_option(value, *option) for value in values) for option in goal.options),
        product.price <= goal.price_cap,
    ]
    return type_match(product, goal.product) * sum(met) / len(met)
