"""Draws plans, models and traces, for terminals and for notebooks.

The HTML and SVG have no scripts, style sheets or ids, so any number can share a page. Their text
takes the page's colour and their background is the page's, so they follow its theme.
"""

from .blocks import model_html
from .memory import plan_html
from .ops import ops_html, ops_text
from .terminal import plan_text, trace_text
from .timeline import timeline_svg

__all__ = [
    "model_html",
    "ops_html",
    "ops_text",
    "plan_html",
    "plan_text",
    "timeline_svg",
    "trace_text",
]
