"""How any result describes itself, and how a description becomes text, HTML or a plot."""

from gramian.display.content import Bars, Chart, Heatmap, Lines, Series, Summary, Table
from gramian.display.result import Result

__all__ = ["Bars", "Chart", "Heatmap", "Lines", "Result", "Series", "Summary", "Table"]
