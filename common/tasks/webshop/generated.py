"""The built-in tasks: a version of WebShop with few enough tokens to train on a laptop.

Each task has its own small shop, generated from its id, so the model cannot memorise item codes or
positions. Dev and test tasks ask for (kind, material) pairs that no training task asks for.
"""

import random
from functools import lru_cache

from .shop import Goal, Product, Shop

KINDS = ["blanket", "scarf", "hat", "bag", "rug", "pillow", "jacket", "shirt", "belt", "curtain"]
MATERIALS = [
    "wool", "cotton", "silk", "linen", "leather", "denim", "nylon", "velvet", "fleece", "canvas",
]  # fmt: skip
OPTIONS = {
    "color": ["red", "blue", "green", "black", "white", "pink", "brown", "yellow"],
    "size": ["small", "medium", "large"],
}
CODES = [f"b{digit}" for digit in range(10)]
SPLIT_SIZES = {"train": 20_000, "dev": 1_000, "test": 1_000}


def pairs(split: str) -> list[tuple[str, str]]:
    """Each kind and each material has 7 training pairs, 1 dev pair and 2 test pairs."""
    splits = ["train"] * 7 + ["dev"] + ["test"] * 2
    return [
        (kind, material)
        for i, kind in enumerate(KINDS)
        for j, material in enumerate(MATERIALS)
        if splits[(3 * i + j) % 10] == split
    ]


@lru_cache(maxsize=256)  # the episodes of a group share their shop
def generate(task: str) -> tuple[Shop, Goal]:
    rng = random.Random(task)
    kind, material = rng.choice(pairs(task.partition("-")[0]))
    cap = rng.choice([30, 50, 70])
    names = ["color", "size"] if rng.random() < 0.3 else ["color"]
    codes = iter(rng.sample(CODES, len(CODES)))

    def product(kind: str, material: str, prices: range) -> Product:
        price = rng.choice(prices)
        return Product(
            asin=next(codes),
            title=f"{kind} {material}".title(),
            description=f"A {kind} made of {material}.",
            bullets=[material],
            options={name: rng.sample(OPTIONS[name], 2) for name in names},
            price=price,
            price_tag=f"${price}",
            attributes=[material],
            query=kind,
            categories=frozenset([kind]),
        )

    affordable, too_expensive = range(20, cap, 20), range(cap + 10, 100, 20)
    target = product(kind, material, affordable)
    others = rng.sample([m for m in MATERIALS if m != material], rng.randint(2, 3))
    products = [target, *(product(kind, other, affordable) for other in others)]
    if rng.random() < 0.2:  # Add a matching product that is too expensive.
        products.append(product(kind, material, too_expensive))
    for other in rng.sample([k for k in KINDS if k != kind], 2):  # distractors for a bad search
        products.append(product(other, rng.choice(MATERIALS), affordable))
    rng.shuffle(products)

    options = [(name, rng.choice(values)) for name, values in target.options.items()]
    wishes = ", ".join(f"{name} {value}" for name, value in options)
    goal = Goal(
        instruction=f"Find a {material} {kind}, {wishes}, under ${cap}",
        keywords=f"{material} {kind}",
        kind=kind,
        product=target,
        attributes=[material],
        options=options,
        price_cap=cap,
    )
    return Shop(products), goal


class Generated:
    description = "built-in WebShop (generated tasks, not the benchmark)"

    def tasks(self, split: str) -> list[str]:
        return [f"{split}-{i}" for i in range(SPLIT_SIZES[split])]

    def open(self, task: str) -> tuple[Shop, Goal]:
        return generate(task)
