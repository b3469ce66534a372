"""Matrix multiplication in register tiles. Sizes and strides come at run time, so all kernels share one copy.

The right factor is read in panels of `PANEL` vectors. Weights are packed so that a panel is contiguous.
"""

from __future__ import annotations

from ctypes import c_int64, c_void_p

from llvmlite import ir

from jaxrnn.backends.cpu.builder import ADDRESS, FLOATS, INT, Code, Pointer, Record, Value, Variable, define, structure
from jaxrnn.backends.cpu.target import LINE, Target
from jaxrnn.backends.cpu.teams import Seat

PANEL = 2
TALLEST, WIDTHS = 6, (1, 2, 4, 8)  # a tile's rows, and its columns in vectors
FETCHING_HEIGHT = 3  # from here a tile has load slots to spare for prefetching
IN_FLIGHT = 8  # independent sums that keep two multiply-add units of latency 4 busy
BLOCK_BYTES = 16384  # of the right factor, which stay in the first-level cache while all rows pass
SHARED_FROM = 6144  # vector multiply-adds, below which handing work to a team costs more than it saves

# c[row, column] (+)= sum over k of a[row, k] * b[k, column]. Columns come in panels; `a_row` and so on are strides.
Product = structure(
    "Product",
    **dict.fromkeys(("a", "b", "c"), c_void_p),
    **dict.fromkeys(
        ("a_row", "a_depth", "b_depth", "b_panel", "c_row", "c_panel", "rows", "depth", "vectors", "adds"), c_int64
    ),
)


def emit(module: ir.Module, prefix: str, target: Target, itemsize: int) -> None:
    """Defines `multiply(team, product)`."""
    # A tile keeps its sums, a line of one factor and an element of the other in registers.
    widest = [
        max(width for width in WIDTHS if height * width + min(height, width) + 1 <= target.registers)
        for height in range(1, TALLEST + 1)
    ]
    tiles = [
        _emit_tile(module, f"{prefix}tile_{height}_{width}", target, itemsize, height, width)
        if width <= widest[height - 1]
        else None
        for height in range(1, TALLEST + 1)
        for width in WIDTHS
    ]
    table = _constant(
        module, f"{prefix}tiles", ADDRESS, [ADDRESS(None) if t is None else t.bitcast(ADDRESS) for t in tiles]
    )
    limits = _constant(module, f"{prefix}widest", INT, [INT(WIDTHS.index(width)) for width in widest])

    with define(module, f"{prefix}multiply_share", ADDRESS, INT, INT) as code:
        _emit_share(code, code.value(table).to(ADDRESS), code.value(limits).to(INT), target, itemsize)
    share = code.function

    with define(module, f"{prefix}multiply", ADDRESS, ADDRESS) as code:
        team, product = Record(code.arguments[0], Seat), Record(code.arguments[1], Product)
        with code.when((team.size > 1) & (product.rows * product.depth * product.vectors >= SHARED_FROM)):
            code.call(f"{prefix}offer", team, share, product)
            code.call(share.name, product, 0, team.size)
            code.call(f"{prefix}collect", team)
            code.give()
        code.call(share.name, product, 0, 1)


def _constant(module: ir.Module, name: str, element: ir.Type, values: list[ir.Value]) -> ir.GlobalVariable:
    array = ir.GlobalVariable(module, ir.ArrayType(element, len(values)), name)
    array.initializer, array.global_constant = ir.Constant(array.value_type, values), True
    return array


def _emit_share(code: Code, tiles: Pointer, limits: Pointer, target: Target, itemsize: int) -> None:
    """The tiles of share `index` of `shares`, which is a range of columns."""
    product, index, shares = Record(code.arguments[0], Product), *code.arguments[1:]
    a, b, c = (address.to(FLOATS[itemsize]) for address in (product.a, product.b, product.c))
    rows, depth = product.rows, product.depth
    start, stop = code.variable(0), code.variable(product.vectors)
    with code.when(shares > 1):
        panels = (product.vectors + PANEL - 1) // PANEL
        start.value = panels * index // shares * PANEL
        stop.value = (panels * (index + 1) // shares * PANEL).at_most(product.vectors)

    # Rows are dealt evenly, since a last tile of one or two rows would run at a fraction of the speed.
    count, height, taller = code.variable(1), code.variable(rows), code.variable(0)
    block = code.variable(depth)
    with code.when(rows > TALLEST):
        count.value = (rows + TALLEST - 1) // TALLEST
        height.value, taller.value = rows // count.value, rows % count.value
    widest = limits[height.value - (taller.value == 0).choose(1, 0)]
    with code.when(rows > TALLEST):
        deepest = code.value(BLOCK_BYTES // target.vector_bytes) >> widest
        blocks = (depth + deepest - 1) // deepest
        block.value = (depth + blocks - 1) // blocks

    # While the tiles of a column run, each fetches its part of the next column, so that memory is never waited for.
    pace = code.variable(product.b_depth)
    is_packed = product.b_panel > product.b_depth
    with code.when((rows > TALLEST) & is_packed):
        pace.value = (product.b_depth + count.value - 1) // count.value
    with code.loop(depth, step=block.value) as k:
        deep = (depth - k).at_most(block.value)
        column, order = code.variable(start.value), code.variable(widest)
        adds = (k > 0).choose(1, product.adds)
        with code.repeat(lambda: column.value < stop.value):
            with code.repeat(lambda: column.value + (code.value(1) << order.value) > stop.value):
                order.value -= 1
            right = b + (k * product.b_depth + column.value // PANEL * product.b_panel)
            row, width = code.variable(0), code.value(1) << order.value
            is_last = column.value + 2 * width > stop.value  # fetching past the end would walk the page tables
            with code.loop(count.value) as tile:
                size = height.value + (tile < taller.value).choose(1, 0)
                left = a + (row.value * product.a_row + k * product.a_depth)
                out = c + (row.value * product.c_row + column.value // PANEL * product.c_panel)
                function = tiles[(size - 1) * len(WIDTHS) + order.value]
                ahead = width // PANEL * product.b_panel + is_packed.choose(tile * deep * pace.value, 0)
                fetching = is_last.choose(0, ahead), is_last.choose(0, pace.value)
                code.call(function, product, left, right, out, deep, adds, *fetching)
                row.value += size
            column.value += width


def _emit_tile(module: ir.Module, name: str, target: Target, itemsize: int, height: int, width: int) -> ir.Function:
    """`tile(product, a, b, c, depth, adds, ahead, pace)`. At each k it prefetches b from `ahead + k * pace` on."""
    with define(module, name, ADDRESS, ADDRESS, ADDRESS, ADDRESS, INT, INT, INT, INT) as code:
        product, lanes = Record(code.arguments[0], Product), target.lanes(itemsize)
        a, b, c = (address.to(FLOATS[itemsize]) for address in code.arguments[1:4])
        depth, adds, ahead, pace = code.arguments[4:]
        a_depth, b_depth, c_row = product.a_depth, product.b_depth, product.c_row
        rows = [a + row * product.a_row for row in range(height)]
        columns = [b + (v // PANEL * product.b_panel + v % PANEL * lanes) for v in range(width)]
        cells = [(row, v) for row in range(height) for v in range(width)]

        places = {(row, v): c + (row * c_row + v // PANEL * product.c_panel + v % PANEL * lanes) for row, v in cells}
        per_line = max(1, min(PANEL, LINE // target.vector_bytes))
        for row, v in cells if height >= FETCHING_HEIGHT else ():
            if v % per_line == 0:
                places[row, v].prefetch()

        # A small tile splits the depth over several sets of sums, to hide the latency of a multiply-add.
        zero = code.value(0.0, ir.VectorType(FLOATS[itemsize], lanes))
        sets = [{cell: code.variable(zero) for cell in cells} for _ in range(min(4, max(1, IN_FLIGHT // len(cells))))]

        def accumulate(k: Value, sums: dict[tuple[int, int], Variable]) -> None:
            lefts: dict[int, Value] = {}
            rights: dict[int, Value] = {}
            for row, v in cells if height > width else sorted(cells, key=lambda cell: cell[1]):
                if row not in lefts:
                    lefts[row] = rows[row][k * a_depth].splat(lanes)
                if v not in rights:
                    rights[v] = (columns[v] + k * b_depth).load(lanes)
                sums[row, v].value = code.fma(lefts[row], rights[v], sums[row, v].value)
            for column in columns[::per_line] if height >= FETCHING_HEIGHT else ():
                (column + ahead + k * pace).prefetch()

        whole = depth - depth % len(sets)
        with code.loop(whole, step=len(sets)) as k:
            for offset, sums in enumerate(sets):
                accumulate(k + offset, sums)
        if len(sets) > 1:
            with code.loop(depth, start=whole) as k:
                accumulate(k, sets[0])

        results = {cell: sum((sums[cell].value for sums in sets[1:]), sets[0][cell].value) for cell in cells}
        with code.when(adds != 0):
            for cell, place in places.items():
                place.store(results[cell] + place.load(lanes))
            code.give()
        for cell, place in places.items():
            place.store(results[cell])
    return code.function
