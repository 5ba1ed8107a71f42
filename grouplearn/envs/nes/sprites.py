"""Sprites: 64 tiles at arbitrary screen positions. A scanline shows the first eight that overlap it."""

import numpy as np

from grouplearn.envs.nes import video_memory
from grouplearn.envs.nes.machine import HEIGHT, RAM_SIZE
from grouplearn.utils.jit import Record, compile_kernel, to_int64

Y, TILE, ATTRIBUTES, X = range(4)  # a sprite's bytes in OAM. Its top scanline is Y + 1
PALETTE_BITS, BEHIND_BACKGROUND, FLIP_HORIZONTAL, FLIP_VERTICAL = 0x03, 0x20, 0x40, 0x80  # bits of ATTRIBUTES
SPRITE_PATTERN_TABLE = 0x08  # in PPUCTRL
MAX_SPRITES_PER_SCANLINE = 8
SPRITE_ZERO = np.uint64(1)


@compile_kernel
def run_oam_dma(nes: Record, source_address: int) -> None:
    """Copy the RAM page at `source_address` to the object attribute memory (OAM) of `nes`.

    Also precompute the sprites that each scanline selects.
    """
    source_address &= RAM_SIZE - 256
    for index in range(256):
        nes.oam[index] = nes.memory[source_address + index]
    for scanline in range(HEIGHT):
        nes.sprites_by_scanline[scanline] = 0
    for sprite in range(64):
        y = to_int64(nes.oam[4 * sprite + Y])
        for scanline in range(y, min(y + 8, HEIGHT)):
            nes.sprites_by_scanline[scanline] |= SPRITE_ZERO << np.uint64(sprite)
    nes.sprites_fetched = 0


@compile_kernel
def select_sprites(nes: Record) -> None:
    """Run sprite evaluation on `nes`: at the end of a scanline, select the sprites of the next one.

    Scanline 0 therefore gets the sprites selected on scanline 239 of the previous frame.
    """
    selected = nes.selected_sprites = nes.sprites_by_scanline[nes.scanline]
    # nes-py prefetches the patterns only if the scanline has two or more sprites.
    nes.sprites_fetched = nes.rendering_enabled and selected & (selected - SPRITE_ZERO) != 0


@compile_kernel
def read_pattern_row(nes: Record, sprite: int) -> tuple[int, int]:
    """Return the low and high bit planes of the eight pixels of `sprite` on the current scanline of `nes`."""
    y, tile = nes.oam[4 * sprite + Y], nes.oam[4 * sprite + TILE]
    if nes.sprites_fetched:
        row = (nes.scanline - 1) % HEIGHT - y
    else:
        row_offset = nes.scanline - (y + 1) % 256
        # On scanline 0 the offset is negative, and nes-py then reads a row that precedes the tile.
        row = row_offset % 8 if row_offset >= 0 else -(-row_offset % 8)
    if nes.oam[4 * sprite + ATTRIBUTES] & FLIP_VERTICAL:
        row ^= 7
    address = (0x1000 if nes.ppu_control & SPRITE_PATTERN_TABLE else 0) + 16 * tile + row
    return video_memory.read_byte(nes, address), video_memory.read_byte(nes, address + 8)
