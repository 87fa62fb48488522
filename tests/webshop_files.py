"""A few invented products in the format of WebShop's official files."""

import json


def product(asin, name, price, **changes):
    return {
        "asin": asin,
        "name": name,
        "full_description": "Café quality.",
        "small_description": ["Machine wash"],
        "pricing": price,
        "customization_options": {
            "Color": [{"value": "228Black "}, {"value": "Red/White"}],
            "Size": [{"value": "S"}, {"value": "L"}],
            "Fit": None,
        },
        "query": "shirts",
        "product_category": "Clothing › Men › Shirts",
        **changes,
    }


FILES = {
    "items_shuffle_1000.json": [
        product("B01", "Linen Shirt", "$12.50"),
        product("B02", "Silk Shirt", "$900.00 - $1,200.00"),
        product("B03", "Desk Lamp", "", customization_options="", small_description="Bright"),
        product("nan", "Skipped Shirt", "$1"),
    ],
    "items_ins_v2_1000.json": {
        "B01": {
            "attributes": ["slim fit"],
            "instruction": "Find me slim fit shirts",
            "instruction_attributes": ["slim fit", "machine wash"],
        },
        "B02": {"attributes": []},
    },
    "items_human_ins.json": {
        "B01": [
            {
                "instruction": "i want a black shirt.",
                "instruction_attributes": ["slim fit"],
                "instruction_options": ["black"],
            }
        ]
    },
}


def write_files(folder, write=lambda content: json.dumps(content).encode()):
    folder.mkdir(exist_ok=True)
    for name, content in FILES.items():
        (folder / name).write_bytes(write(content))
    return str(folder)
