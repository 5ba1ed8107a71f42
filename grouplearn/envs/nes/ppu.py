"""PPU timing. A frame has 262 scanlines of 341 dots, of which 240 scanlines of 256 dots are visible.

The vertical blank (vblank) follows the visible scanlines. Its start raises an NMI, after which the game may write video
memory. The game also polls for the *sprite 0 hit*, where sprite 0 overlaps the background at the bottom of the status
bar, and scrolls only the scanlines below it.
"""

from grouplearn.envs.nes import renderer, sprites
from grouplearn.envs.nes.machine import HEIGHT, WIDTH
from grouplearn.envs.nes.video_memory import HORIZONTAL_BITS, VERTICAL_BITS, increment_coarse_x, increment_y
from grouplearn.utils.jit import Record, compile_kernel, to_int64

DOTS_PER_SCANLINE, SCANLINE_COUNT = 341, 262
VBLANK_SCANLINE = 241
PRE_RENDER_SCANLINE = 261  # precedes scanline 0
NMI_ENABLE = 0x80  # in PPUCTRL


@compile_kernel
def run_until_dot(nes: Record, target_dot_count: int) -> None:
    """Run the PPU of `nes` until `target_dot_count` dots have elapsed since power-on, at most a scanline per step."""
    while nes.dot_count < target_dot_count:
        scanline_length = DOTS_PER_SCANLINE
        if nes.scanline == PRE_RENDER_SCANLINE and nes.is_odd_frame and nes.rendering_enabled:
            scanline_length = max(DOTS_PER_SCANLINE - 1, nes.dot + 1)  # odd frames skip one dot
        start_dot = nes.dot
        end_dot = min(scanline_length, start_dot + target_dot_count - nes.dot_count)
        if nes.scanline < HEIGHT:
            _run_visible_scanline(nes, start_dot, end_dot)
        elif nes.scanline == VBLANK_SCANLINE and start_dot == 0:
            nes.in_vblank = 1
            nes.nmi_pending = nes.ppu_control & NMI_ENABLE
        elif nes.scanline == PRE_RENDER_SCANLINE:
            _run_pre_render_scanline(nes, start_dot, end_dot)
        nes.dot_count += end_dot - start_dot
        nes.dot = end_dot
        if end_dot == scanline_length:
            _advance_scanline(nes)


@compile_kernel
def _run_visible_scanline(nes: Record, start_dot: int, end_dot: int) -> None:
    """Run the dots in [`start_dot`, `end_dot`) of the current scanline."""
    if start_dot < WIDTH:
        visible_end = min(end_dot, WIDTH)
        if nes.renders_screen or (nes.selected_sprites & sprites.SPRITE_ZERO and not nes.sprite_zero_hit):
            renderer.render_pixels(nes, start_dot, visible_end)
        if nes.rendering_enabled:
            nes.vram_address = increment_coarse_x(
                nes.vram_address, (nes.fine_x + visible_end >> 3) - (nes.fine_x + start_dot >> 3)
            )
    if nes.rendering_enabled and start_dot <= WIDTH < end_dot:
        nes.vram_address = increment_y(nes.vram_address)
    if nes.rendering_enabled and start_dot <= WIDTH + 1 < end_dot:
        _reload_scroll(nes, HORIZONTAL_BITS)


@compile_kernel
def _run_pre_render_scanline(nes: Record, start_dot: int, end_dot: int) -> None:
    """Run the dots in [`start_dot`, `end_dot`), which clear the status flags and reload the scroll position."""
    if start_dot <= 0 < end_dot:
        nes.in_vblank = nes.sprite_zero_hit = 0
    if nes.rendering_enabled and start_dot <= WIDTH + 1 < end_dot:
        _reload_scroll(nes, HORIZONTAL_BITS)
    if nes.rendering_enabled and start_dot < 304 and end_dot > 280:
        _reload_scroll(nes, VERTICAL_BITS)


@compile_kernel
def _reload_scroll(nes: Record, axis_bits: int) -> None:
    """Copy the `axis_bits` of `temp_address` to `vram_address`, which resets the scroll position on that axis."""
    nes.vram_address = nes.vram_address & ~axis_bits | nes.temp_address & axis_bits


@compile_kernel
def _advance_scanline(nes: Record) -> None:
    if nes.scanline < HEIGHT:
        sprites.select_sprites(nes)
    nes.scanline, nes.dot = (nes.scanline + 1) % SCANLINE_COUNT, 0
    if nes.scanline == PRE_RENDER_SCANLINE:
        nes.is_odd_frame ^= 1


@compile_kernel
def _compute_last_dot_before(nes: Record, scanline: int, dot: int) -> int:
    """Return the highest dot count before the PPU next reaches `dot` of `scanline`. It may be 1 too low, never high."""
    dot_distance = ((scanline - nes.scanline) * DOTS_PER_SCANLINE + dot - nes.dot) % (
        SCANLINE_COUNT * DOTS_PER_SCANLINE
    )
    return nes.dot_count + max(0, dot_distance - 1)


@compile_kernel
def compute_last_dot_before_vblank(nes: Record) -> int:
    """Return a dot count up to which `nes` does not start the next vblank."""
    return _compute_last_dot_before(nes, VBLANK_SCANLINE, 0)


@compile_kernel
def compute_sprite_zero_stable_dot(nes: Record) -> int:
    """Return a dot count up to which `nes.sprite_zero_hit` cannot change, provided that the game only polls it."""
    if nes.sprite_zero_hit:
        return _compute_last_dot_before(nes, PRE_RENDER_SCANLINE, 0)
    top, left = nes.oam[sprites.Y] + 1, to_int64(nes.oam[sprites.X])
    is_on_scanline = nes.selected_sprites & sprites.SPRITE_ZERO
    if is_on_scanline and nes.dot < left + 8:
        return _compute_last_dot_before(nes, nes.scanline, max(left, nes.dot))
    if is_on_scanline or top - 1 <= nes.scanline < top + 8:
        return _compute_last_dot_before(nes, nes.scanline + 1, left)
    return _compute_last_dot_before(nes, top, left)
