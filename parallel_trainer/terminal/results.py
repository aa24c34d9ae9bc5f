"""Results as plain text, in aligned columns that survive a pipe or a narrow window."""

from collections.abc import Iterable

from rich.cells import cell_len

from parallel_trainer.interface.results import RunResult
from parallel_trainer.interface.tables import Block, Table, run_blocks
from parallel_trainer.support.text import plain_text


def run_text(result: RunResult) -> str:
    return blocks_text(run_blocks(result))


def blocks_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(block if isinstance(block, str) else table_text(block) for block in blocks)


def table_text(table: Table) -> str:
    rows = [[" ".join(plain_text(cell).split()) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]
    return "\n".join([table.title, *lines] if table.title else lines)
