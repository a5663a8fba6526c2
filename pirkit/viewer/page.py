"""One self-contained HTML page of three linked columns: a model's ops, what they lower to, and how that is grouped.

All that comes from the program travels as JSON, and the script shows it only through `textContent`.
"""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

from pir.text.listing import Row, readable


def filled_page(view: str, headings: tuple[str, str], data: Mapping[str, Any]) -> str:
    """`view` names the script that describes the items, and `headings` are those of the two columns on the right."""
    script, style = _asset(view) + _asset("viewer.js"), _asset("viewer.css")
    # Without "<", no name can end the element that holds the data.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    policy = f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'"
    page = Template(_asset("viewer.html"))
    return page.substitute(policy=policy, style=style, data=text, script=script, middle=headings[0], right=headings[1])


def op_item(row: Row) -> dict[str, Any]:
    item = row._asdict()
    del item["op"]
    return item | {"rules": readable(" > ".join(row.op.location.rules)), "composite": row.op.body is not None}


def _asset(name: str) -> str:
    return resources.files("pirkit.viewer").joinpath(name).read_text("utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
