"""A small invented catalogue, in WebShop's input format."""

import json

CRUMB = " \N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} "


def item(asin, name, query, category, pricing="$12.50", options=None, **fields):
    choices = {name: values and [{"value": v} for v in values] for name, values in (options or {}).items()}
    return {
        "asin": asin,
        "name": name,
        "full_description": "",
        "small_description": [],
        "pricing": pricing,
        "query": query,
        "product_category": category.replace("/", CRUMB),
        "customization_options": choices or "",
    } | fields


ITEMS = [
    item(
        "B0BOOTS",
        "Tarn hiking boots",
        " Boots ",
        "Clothes/Shoes/Boots",
        "$1,040.00 to $1,060.50",
        {"Size": ["8", "9"], "Color": [" Moss/Grey ", "Rust"], "Fit": None},
        full_description="Waterproof leather for café walks.",
        small_description=["Rubber sole", "Red laces"],
    ),
    item("B0WELLY", "Puddle rain boots", "wellies", "Clothes/Shoes/Rain", "", small_description="Waterproof"),
    item("B0KETTLE", "Wren steel kettle", "kettles", "Home/Kitchen", "$24.00"),
    item("B0KETTLE", "A repeated ASIN", "kettles", "Home/Kitchen"),
    item("nan", "No ASIN", "kettles", "Home/Kitchen"),
    item("B0FAR2LONG99", "A long ASIN", "kettles", "Home/Kitchen"),
    *(item(f"B0MUG{number:02d}", f"Clay mug model{number}", "mugs", "Home/Kitchen") for number in range(12)),
]


def wanted(kind, *attributes):
    return {
        "attributes": attributes,
        "instruction": f"Find me {kind} with {', '.join(attributes)}",
        "instruction_attributes": attributes,
    }


FILES = {
    "items_shuffle_1000.json": ITEMS,
    "items_ins_v2_1000.json": {
        "B0BOOTS": wanted("hiking boots", "waterproof", "rubber sole"),
        "B0KETTLE": wanted("kettles", "steel"),
        **{f"B0MUG{number:02d}": wanted("mugs", f"model{number}") for number in range(12)},
    },
    "items_human_ins.json": {
        "B0BOOTS": [
            {
                "instruction": "rust boots.",
                "instruction_attributes": ["red"],
                "instruction_options": ["rust"],
            },
            {"instruction": "any boots", "instruction_attributes": [], "instruction_options": []},
        ]
    },
    "title_nouns.json": {entry["asin"]: entry["name"].lower().split() for entry in reversed(ITEMS)},
}


def write_shop(folder, encoding="utf-8", indent=None, **replaced):
    folder.mkdir(exist_ok=True)
    for name, content in FILES.items():
        text = json.dumps(
            replaced.get(name.removesuffix(".json"), content), ensure_ascii=False, indent=indent
        )
        (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    return folder
