"""A page as one HTML file that needs no server and no network."""

import base64
import hashlib
import json
from typing import Any

from ssmjax.pages.assets import POLICY, STATIC, plotly_script


def whole_page(contents: dict[str, Any]) -> str:
    # A module at a data: address has no neighbours, so modules find each other through an import map.
    sources = {it.name: it.read_text("utf-8").replace('from "./', 'from "ssmjax/') for it in STATIC.glob("*.js")}
    modules = {f"ssmjax/{name}": f"data:text/javascript;base64,{_base64(it.encode())}" for name, it in sources.items()}
    scripts = {
        "importmap": json.dumps({"imports": modules}, sort_keys=True),
        "text/javascript": plotly_script().read_text("utf-8"),
        "module": 'import "ssmjax/main.js";',
    }
    hashes = " ".join(f"'sha256-{_base64(hashlib.sha256(it.encode()).digest())}'" for it in scripts.values())
    styles = "".join(it.read_text("utf-8") for it in sorted(STATIC.glob("*.css")))
    # With no "<" in it, no text can end the element that holds it.
    data = json.dumps(contents, separators=(",", ":")).replace("<", "\\u003c")
    head = [
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}; script-src data: {hashes}">',
        f"<style>{styles}</style>",
        f'<script type="application/json" id="report">{data}</script>',
        *(f'<script type="{kind}">{it}</script>' for kind, it in scripts.items()),
    ]
    before, _, after = (STATIC / "index.html").read_text("utf-8").split("<!-- assets -->")
    return before + "\n".join(head) + after


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
