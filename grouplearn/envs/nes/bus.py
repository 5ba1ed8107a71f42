"""The NES CPU's addresses below the cartridge's: RAM, picture processing unit (PPU) registers and controller ports."""

from grouplearn.envs.nes import ppu, sprites, video_memory
from grouplearn.envs.nes.machine import RAM_SIZE
from grouplearn.utils.jit import Record, compile_kernel, to_int64

PPU_CONTROL, PPU_MASK, PPU_STATUS, PPU_SCROLL, PPU_ADDRESS, PPU_DATA = 0x2000, 0x2001, 0x2002, 0x2005, 0x2006, 0x2007
OAM_DMA, CONTROLLER, SECOND_CONTROLLER = 0x4014, 0x4016, 0x4017

INCREMENT_BY_ROW = 0x04  # in PPUCTRL: each PPUDATA access increments the VRAM address by 32, not by 1
SHOW_BACKGROUND = 0x08  # in PPUMASK. The game toggles the sprites together with it, and never masks the left edge
OPEN_BUS = 0x40  # the controller drives only bit 0, and the other bits keep the address's high byte
OAM_DMA_CYCLES = 513  # the CPU stall while sprite data is copied to object attribute memory (OAM)


@compile_kernel
def read_byte(nes: Record, address: int, cycle: int) -> int:
    """Return the byte that the CPU of `nes` reads from `address` in `cycle`, and apply the read's side effects."""
    if address < PPU_CONTROL:  # RAM is mirrored up to this address
        return to_int64(nes.memory[address & (RAM_SIZE - 1)])
    if address == PPU_STATUS:
        ppu.run_until_dot(nes, 3 * cycle)  # the PPU runs 3 dots (pixel clock ticks) per CPU cycle
        status = nes.in_vblank << 7 | nes.sprite_zero_hit << 6
        nes.in_vblank = nes.write_toggle = 0
        return status
    if address == PPU_DATA:  # reads are buffered: each returns the byte that the previous one fetched
        ppu.run_until_dot(nes, 3 * cycle)
        value, nes.read_buffer = nes.read_buffer, video_memory.read_byte(nes, nes.vram_address)
        _increment_vram_address(nes)
        return value
    if address == CONTROLLER:  # each read shifts out one button
        if nes.strobe:
            return OPEN_BUS | nes.buttons & 1
        pressed = nes.shift_register & 1
        nes.shift_register >>= 1
        return OPEN_BUS | pressed
    return OPEN_BUS if address == SECOND_CONTROLLER else 0


@compile_kernel
def write_byte(nes: Record, address: int, value: int, cycle: int) -> int:
    """Write `value` to `address` of `nes` in `cycle`, and return the number of cycles for which the CPU stalls.

    Writes to the audio processing unit are ignored.
    """
    if address < PPU_CONTROL:
        nes.memory[address & (RAM_SIZE - 1)] = value
    elif address <= PPU_DATA:
        ppu.run_until_dot(nes, 3 * cycle)
        _write_ppu_register(nes, address, value)
    elif address == OAM_DMA:
        ppu.run_until_dot(nes, 3 * cycle)
        sprites.run_oam_dma(nes, value << 8)
        return OAM_DMA_CYCLES + cycle % 2
    elif address == CONTROLLER:
        nes.strobe = value & 1
        if not nes.strobe:
            nes.shift_register = nes.buttons
    return 0


@compile_kernel
def _write_ppu_register(nes: Record, address: int, value: int) -> None:
    """Write `value` to the PPU register at `address`.

    PPUSCROLL and PPUADDR each take two writes to set `nes.temp_address`, whose bits `video_memory` documents.
    """
    if address == PPU_CONTROL:
        nes.ppu_control = value
        nes.temp_address = nes.temp_address & ~0x0C00 | (value & 3) << 10  # nametable select
        nes.sprites_fetched = 0
    elif address == PPU_MASK:
        nes.rendering_enabled = value & SHOW_BACKGROUND
        nes.sprites_fetched = 0
    elif address == PPU_SCROLL:
        if nes.write_toggle:  # Y scroll
            nes.temp_address = nes.temp_address & ~0x73E0 | (value & 7) << 12 | (value >> 3) << 5
        else:  # X scroll
            nes.temp_address = nes.temp_address & ~0x001F | value >> 3
            nes.fine_x = value & 7
        nes.write_toggle ^= 1
    elif address == PPU_ADDRESS:
        if nes.write_toggle:
            nes.vram_address = nes.temp_address = nes.temp_address & ~0x00FF | value
        else:
            nes.temp_address = nes.temp_address & 0x00FF | (value & 0x3F) << 8
        nes.write_toggle ^= 1
    elif address == PPU_DATA:
        video_memory.write_byte(nes, nes.vram_address, value)
        _increment_vram_address(nes)


@compile_kernel
def _increment_vram_address(nes: Record) -> None:
    nes.vram_address = (nes.vram_address + (32 if nes.ppu_control & INCREMENT_BY_ROW else 1)) & 0xFFFF
