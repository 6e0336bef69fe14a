"""Sphinx's settings. ``make docs`` builds the manual, and ``tests/test_docs.py`` runs its code."""

import inspect
from typing import Any

project, copyright = "torchrl_ext", "the torchrl_ext contributors"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme, html_title = "furo", project
html_static_path, html_css_files = ["_static"], ["wide.css"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_member_order, autodoc_typehints = "bysource", "none"
napoleon_use_ivar = True


def constructor(app: Any, kind: str, name: str, cls: Any, *rest: Any) -> tuple[str, None] | None:
    """TorchRL's metaclasses would show every sampler and collector as ``(*args, **kwargs)``."""
    if kind != "class":
        return None
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    shown = [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if parameter.name != "unknown"
    ]
    text = str(inspect.Signature(shown))
    return text.replace("<built-in function perf_counter>", "time.perf_counter"), None


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", constructor)
