"""The PPU's address space: pattern tables (tile pixels), nametables (tile maps), then the palette.

During rendering, `vram_address` is the current position in the scrolled background. From the lowest bit up, it holds
coarse X (the tile column, 5 bits), coarse Y (the tile row, 5), the horizontal and the vertical nametable (1 each), and
fine Y (the pixel row within the tile, 3).
"""

from grouplearn.utils.jit import Record, compile_kernel, to_int64

NAMETABLE_START, PALETTE_START = 0x2000, 0x3F00
HORIZONTAL_BITS, VERTICAL_BITS = 0x041F, 0x7BE0  # the address bits of each scroll axis


@compile_kernel
def _get_palette_index(address: int) -> int:
    """Return the palette index of `address`. The sprites' four transparent entries mirror the background's."""
    return address & (0x0F if address % 4 == 0 else 0x1F)


@compile_kernel
def read_byte(nes: Record, address: int) -> int:
    """Return the byte at the PPU `address` of `nes`."""
    address &= 0x3FFF
    if address < NAMETABLE_START:
        return to_int64(nes.pattern_tables[address])
    if address < PALETTE_START:
        return to_int64(nes.nametables[address & 0x7FF])  # vertical mirroring
    return to_int64(nes.palette[_get_palette_index(address)])


@compile_kernel
def write_byte(nes: Record, address: int, value: int) -> None:
    """Write `value` to the PPU `address` of `nes`. Writes to the pattern tables, which are ROM, are ignored."""
    address &= 0x3FFF
    if address >= PALETTE_START:
        nes.palette[_get_palette_index(address)] = value
    elif address >= NAMETABLE_START:
        nes.nametables[address & 0x7FF] = value


@compile_kernel
def increment_coarse_x(address: int, tile_count: int) -> int:
    """Return `address` moved right by `tile_count` tiles, wrapping into the horizontally adjacent nametable."""
    coarse_x = (address & 0x1F | address >> 5 & 0x20) + tile_count
    return address & ~HORIZONTAL_BITS | coarse_x & 0x1F | (coarse_x & 0x20) << 5


@compile_kernel
def increment_y(address: int) -> int:
    """Return `address` moved down by one pixel row, wrapping into the vertically adjacent nametable."""
    if address & 0x7000 != 0x7000:
        return address + 0x1000
    coarse_y, address = address >> 5 & 0x1F, address & ~0x73E0
    if coarse_y == 29:  # the last tile row of a nametable
        return address ^ 0x0800
    return address | (coarse_y + 1) % 32 << 5
