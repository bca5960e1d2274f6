"""The result of `diagnose`, formatted as text or as HTML for a notebook."""

import html
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

_HEADINGS = ("layer", "activation", "spread", "dead", "saturated", "saturation", "gradient", "signal")
_TEXT_COLUMN_COUNT = 2  # the remaining columns are numeric
_LINE_WIDTH = 100


class LayerRow(NamedTuple):
    name: str
    activation: str
    spread: float  # the standard deviation of the outputs
    dead: float | None  # a fraction of the units, or None if this does not apply to the layer
    saturated: float | None
    gradient: float  # the root mean square of the weights' gradients
    signal: float  # the gradient norm at the pre-activations, relative to the output layer's
    saturation: float | None = None  # the fraction of all activations, over units and samples

    def format_cells(self) -> tuple[str, ...]:
        fractions = ["-" if x is None else f"{x:.0%}" for x in (self.dead, self.saturated, self.saturation)]
        magnitudes = [f"{value:.2g}" for value in (self.spread, self.gradient, self.signal)]
        return (self.name, self.activation or "-", magnitudes[0], *fractions, *magnitudes[1:])


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """`layers` has a row for each layer of weights. `findings` is empty for a healthy network."""

    layers: list[LayerRow]
    findings: list[str]
    loss: float
    rows: int  # the number of samples that were used

    def _format_summary(self) -> str:
        verdict = "Findings:" if self.findings else "Nothing looks wrong."
        return f"The loss is {self.loss:.4g} on {self.rows:,} rows. {verdict}"

    def __repr__(self) -> str:
        table = [_HEADINGS, *[layer.format_cells() for layer in self.layers]]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        aligners = [str.ljust if index < _TEXT_COLUMN_COUNT else str.rjust for index in range(len(widths))]
        lines = [
            "  ".join(align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True))
            for row in table
        ]
        bullets = [textwrap.fill(f"- {text}", _LINE_WIDTH, subsequent_indent="  ") for text in self.findings]
        return "\n".join([*lines, self._format_summary(), *bullets])

    def _repr_html_(self) -> str:
        body = "".join(_format_html_row("td", layer.format_cells()) for layer in self.layers)
        bullets = "".join(f"<li>{html.escape(text)}</li>" for text in self.findings)
        # The classes keep Jupyter from typesetting a name with dollar signs as LaTeX.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<table><thead>{_format_html_row('th', _HEADINGS)}</thead><tbody>{body}</tbody></table>"
            f"<p>{self._format_summary()}</p><ul>{bullets}</ul></div>"
        )


def _format_html_row(tag: str, cells: tuple[str, ...]) -> str:
    elements = []
    for index, cell in enumerate(cells):
        alignment = "left" if index < _TEXT_COLUMN_COUNT else "right"
        elements.append(f'<{tag} style="text-align: {alignment}">{html.escape(cell)}</{tag}>')
    return f"<tr>{''.join(elements)}</tr>"
