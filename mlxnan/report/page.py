"""The report as HTML."""

import html

from mlxnan.report.data import Report


def as_fragment(report: Report) -> str:
    return f"<pre>{html.escape(str(report))}</pre>"


def as_page(report: Report) -> str:
    return f"<!doctype html><meta charset=utf-8>{as_fragment(report)}"
