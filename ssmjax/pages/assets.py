"""The page's own files, and the JavaScript that plotly's package carries."""

import importlib.util
from pathlib import Path

from ssmjax.errors import UserError

STATIC = Path(__file__).parent / "static"
# Plotly styles its charts inline. With every other source closed, a style has nowhere to send anything.
POLICY = (
    "default-src 'none'; style-src 'self' 'unsafe-inline'; img-src data: blob:; base-uri 'none'; form-action 'none'"
)


def plotly_script() -> Path:
    """Found without importing the package, none of whose Python is needed."""
    found = importlib.util.find_spec("plotly")
    if not (found and found.origin):
        raise UserError("The charts need plotly, which is not installed. Run `pip install plotly`.")
    return Path(found.origin).parent / "package_data" / "plotly.min.js"
