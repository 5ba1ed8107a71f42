"""Rendering of a scanline segment: first the background, eight pixels at a time, then the sprites.

A tile's pixel is a 2-bit color index. 0 is transparent, and 1 to 3 select a color of a four-entry subpalette.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from grouplearn.envs.nes import sprites
from grouplearn.envs.nes.machine import WIDTH
from grouplearn.envs.nes.video_memory import increment_coarse_x
from grouplearn.state import Array
from grouplearn.utils.jit import Record, compile_kernel, to_int64

BACKGROUND_PATTERN_TABLE = 0x10  # in PPUCTRL
ATTRIBUTE_TABLE = 0x3C0  # offset in a nametable of the table that assigns a subpalette to each 2 × 2 tiles
SPRITE_PALETTE = 0x10
BYTE_BROADCAST = np.uint64(0x0101_0101_0101_0101)


@compile_kernel
def render_pixels(nes: Record, start_x: int, end_x: int) -> None:
    """Render the pixels in [`start_x`, `end_x`) of the current scanline of `nes`, and detect a sprite 0 hit."""
    screen = nes.screen[nes.scanline * WIDTH :]
    if not nes.rendering_enabled:
        for x in range(start_x, end_x):
            screen[np.uint64(x)] = _get_pixel_value(nes, to_int64(0))
        return
    tile_offset = (nes.fine_x + start_x) % 8  # pixels of the first tile that lie left of start_x
    _render_tiles(nes, (tile_offset + end_x - start_x + 7) // 8)
    pixels, destination = nes.line_pixels.view(np.uint8)[tile_offset:], screen[start_x:]
    for index in range(end_x - start_x):
        destination[index] = pixels[index]
    if nes.selected_sprites:
        _render_sprites(nes, screen, start_x, end_x, nes.line_opaque.view(np.uint8)[tile_offset:])


@compile_kernel
def _get_pixel_value(nes: Record, palette_index: int) -> np.uint8:
    return nes.output_palette[nes.palette[palette_index & 0x1F] & 0x3F]


@compile_kernel
def _render_tiles(nes: Record, tile_count: int) -> None:
    """Render `tile_count` background tiles to `line_pixels` and `line_opaque`.

    A tile's eight pixels are packed into one uint64, so bitmasks select all their colors at once.
    """
    address, backdrop = nes.vram_address, _get_pixel_value(nes, to_int64(0)) * BYTE_BROADCAST
    row_offset = (0x1000 if nes.ppu_control & BACKGROUND_PATTERN_TABLE else 0) + (address >> 12 & 7)
    for index in range(tile_count):
        tile_address = increment_coarse_x(address, index)
        pattern_address = row_offset + 16 * nes.nametables[tile_address & 0x7FF]
        low_plane, high_plane = nes.expanded_patterns[pattern_address], nes.expanded_patterns[pattern_address + 8]
        nes.line_opaque[index] = opaque = low_plane | high_plane
        pixels = backdrop
        if opaque:
            attribute_byte = nes.nametables[
                tile_address & 0x400 | ATTRIBUTE_TABLE | tile_address >> 4 & 0x38 | tile_address >> 2 & 0x07
            ]
            subpalette = 4 * (attribute_byte >> (tile_address >> 4 & 4 | tile_address & 2) & 3)
            pixels &= ~opaque
            pixels |= _get_pixel_value(nes, subpalette + 1) * BYTE_BROADCAST & low_plane & ~high_plane
            pixels |= _get_pixel_value(nes, subpalette + 2) * BYTE_BROADCAST & high_plane & ~low_plane
            pixels |= _get_pixel_value(nes, subpalette + 3) * BYTE_BROADCAST & low_plane & high_plane
        nes.line_pixels[index] = pixels


@compile_kernel
def _render_sprites(nes: Record, screen: Array, start_x: int, end_x: int, background: Array) -> None:
    """Draw the selected sprites on `screen`. `background` is nonzero at opaque pixels, and is overwritten.

    Where sprites overlap, the lowest index has priority, even if that sprite is behind the background.
    """
    opaque_bit, sprite_bit = 0x01, 0x02
    for index in range(end_x - start_x):
        background[index] &= opaque_bit
    remaining_sprites = nes.selected_sprites
    for _ in range(sprites.MAX_SPRITES_PER_SCANLINE):
        if not remaining_sprites:
            return
        sprite = to_int64(trailing_zeros(remaining_sprites))
        remaining_sprites ^= sprites.SPRITE_ZERO << np.uint64(sprite)
        left, attributes = to_int64(nes.oam[4 * sprite + sprites.X]), nes.oam[4 * sprite + sprites.ATTRIBUTES]
        low_plane, high_plane = sprites.read_pattern_row(nes, sprite)
        for x in range(max(start_x, left), min(end_x, left + 8)):
            bit = x - left if attributes & sprites.FLIP_HORIZONTAL else 7 - (x - left)
            color_index, pixel_flags = (low_plane >> bit & 1) | (high_plane >> bit & 1) << 1, background[x - start_x]
            if color_index and not pixel_flags & sprite_bit:
                background[x - start_x] |= sprite_bit
                if sprite == 0 and pixel_flags & opaque_bit:
                    nes.sprite_zero_hit = 1
                if not (pixel_flags & opaque_bit and attributes & sprites.BEHIND_BACKGROUND):
                    screen[x] = _get_pixel_value(
                        nes, SPRITE_PALETTE + 4 * (attributes & sprites.PALETTE_BITS) + color_index
                    )
