"""Sphinx's settings. ``make docs`` builds the manual, and runs every tutorial."""

import sys
import warnings
from pathlib import Path

import torchrl

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))

import evidence  # noqa: E402

project, copyright = "torchrl_ext", "the torchrl_ext contributors"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build", "_generated", "tutorials"]
html_theme, html_title = "furo", project
myst_heading_anchors = 3
autodoc_member_order, autodoc_typehints = "bysource", "none"
napoleon_use_ivar = True
sphinx_gallery_conf = {
    "examples_dirs": "tutorials",
    "gallery_dirs": "learn",
    "filename_pattern": r"\.py",
    "within_subsection_order": "FileNameSortKey",
    "abort_on_example_error": True,
    "download_all_examples": False,
    "write_computation_times": False,
    "capture_repr": (),
}

warnings.filterwarnings("ignore", module="torchrl")
torchrl.logger.setLevel("WARNING")
evidence.write(HERE / "learning.jsonl", HERE / "_generated")
