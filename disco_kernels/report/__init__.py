"""Self-contained HTML pages: the report on a steering, a lens's heat map, and lens diagnostics."""

from .lens_pages import diagnostics_page, lens_page
from .steering_page import render_report

__all__ = ["diagnostics_page", "lens_page", "render_report"]
