"""Numbers and rows as a person reads them in a terminal."""

from collections.abc import Mapping, Sequence

from rich.cells import cell_len, set_cell_size

from actserve_cli.terminal import one_line, out


def number(value: float | None, sign: str = "") -> str:
    """Four significant digits, and every digit before the point."""
    if value is None:
        return "-"
    return f"{value:{sign}.0f}" if 9999 < abs(value) < 1e15 else f"{value:{sign}.4g}"


def interval(low: float | None, high: float | None, sign: str = "") -> str:
    return f"[{number(low, sign)}, {number(high, sign)}]"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def print_fields(fields: Mapping[str, str]) -> None:
    width = max(map(len, fields))
    for title, text in fields.items():
        out.print(f"{title:{width}}  {one_line(text)}".rstrip())


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """The keys are the header. If the terminal is too narrow, each row is printed as a block of fields."""
    cells = [list(rows[0]), *([one_line(text) for text in row.values()] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    if out.is_terminal and sum(widths) + 2 * (len(widths) - 1) > out.width:
        for i, row in enumerate(rows):
            if i:
                out.print()
            print_fields(row)
        return
    for i, line in enumerate(cells):
        out.print("  ".join(map(set_cell_size, line, widths)).rstrip(), style=None if i else "bold")
