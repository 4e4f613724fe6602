"""The self-contained HTML report on a steering: its plots, its table and its answers."""

from .page import render_report

__all__ = ["render_report"]
