"""The emulator's Python interface: advance one frame with some buttons pressed, then read the RAM or the screen."""

from pathlib import Path

import numpy as np
from numba import from_dtype, types

from grouplearn.envs.nes import cpu, ppu
from grouplearn.envs.nes.instructions import decode_program
from grouplearn.envs.nes.machine import (
    HEIGHT,
    INSTRUCTION_DTYPE,
    MACHINE_DTYPE,
    PROGRAM_START,
    RAM_SIZE,
    RESET_VECTOR,
    STATE_BYTES,
    WIDTH,
)
from grouplearn.state import Array
from grouplearn.utils.jit import compile_entry_point

# nes-py's frame length. It is 1.5 dots longer than a PPU frame, so the top scanlines of a screen are newer than the
# rest.
FRAME_CYCLES = 29_781
HEADER_BYTES = 16  # of an iNES file. The program ROM and the pattern tables follow

# The NES's 64 colors, in the common RGB approximation that nes-py also uses.
RGB_PALETTE = np.frombuffer(
    bytes.fromhex("""
    7C7C7C 0000FC 0000BC 4428BC 940084 A80020 A81000 881400 503000 007800 006800 005800 004058 000000 000000 000000
    BCBCBC 0078F8 0058F8 6844FC D800CC E40058 F83800 E45C10 AC7C00 00B800 00A800 00A844 008888 000000 000000 000000
    F8F8F8 3CBCFC 6888FC 9878F8 F878F8 F85898 F87858 FCA044 F8B800 B8F818 58D854 58F898 00E8D8 787878 000000 000000
    FCFCFC A4E4FC B8B8F8 D8B8F8 F8B8F8 F8A4C0 F0D0B0 FCE0A8 F8D878 D8F878 B8F8B8 B8F8D8 00FCFC F8D8F8 000000 000000
    """),
    np.uint8,
).reshape(64, 3)
GRAYSCALE_PALETTE = RGB_PALETTE @ np.array([77, 150, 29]) >> 8


@compile_entry_point(from_dtype(MACHINE_DTYPE)[::1], from_dtype(INSTRUCTION_DTYPE)[::1], types.int64, types.boolean)
def _run_frame(machines: Array, program: Array, buttons: int, renders_screen: bool) -> None:
    """Emulate one frame with `buttons` pressed. The whole screen is rendered only if `renders_screen`."""
    nes = machines[0]
    nes.buttons, nes.renders_screen = buttons, renders_screen
    nes.frame_end_cycle += FRAME_CYCLES
    while nes.dot_count < 3 * nes.frame_end_cycle:
        # The CPU may run ahead up to the first cycle in which an NMI could occur.
        cycle = min(nes.frame_end_cycle, ppu.compute_last_dot_before_vblank(nes) // 3 + 1)
        cpu.run_instructions(nes, program, cycle - 1)
        ppu.run_until_dot(nes, 3 * cycle)
        if nes.nmi_pending:
            nes.nmi_pending = 0
            cpu.handle_nmi(nes)
    cpu.run_instructions(nes, program, nes.frame_end_cycle)


class NesEmulator:
    """The Numba emulator, running the iNES file at `rom_path`. It implements `mario.level.Emulator`."""

    def __init__(self, rom_path: Path) -> None:
        self._machines = np.zeros(1, MACHINE_DTYPE)
        nes, rom = self._machines[0], np.fromfile(rom_path, np.uint8, offset=HEADER_BYTES)
        nes["memory"][PROGRAM_START:], nes["pattern_tables"] = np.split(rom, [0x8000])
        nes["expanded_patterns"] = (np.unpackbits(nes["pattern_tables"]) * 255).view(np.uint64)
        nes["output_palette"] = GRAYSCALE_PALETTE
        self._program = decode_program(nes["memory"])

        nes["pc"] = nes["memory"][RESET_VECTOR:].view("<u2")[0]
        nes["sp"], nes["flags"], nes["next_cycle"] = 0xFD, cpu.INTERRUPT_DISABLE, 1
        nes["scanline"], nes["dot"], nes["rendering_enabled"] = ppu.PRE_RENDER_SCANLINE, -1, True

        self.ram: memoryview = nes["memory"][:RAM_SIZE].data
        self._screen = nes["screen"].reshape(HEIGHT, WIDTH)
        self._state = self._machines.view(np.uint8)[:STATE_BYTES].data
        self._previous_state, self._buttons, self._is_rendered = bytes(self._state), 0, False

    def advance_frame(self, buttons: int, will_render: bool = False) -> None:
        """Emulate one frame with the bitmask `buttons` pressed.

        `will_render` is a performance hint that the screen of this frame will be requested.
        """
        self._previous_state, self._buttons, self._is_rendered = bytes(self._state), buttons, will_render
        _run_frame(self._machines, self._program, buttons, will_render)

    def render_grayscale(self) -> Array:
        """Return the screen as a grayscale image, which the next call may overwrite."""
        if not self._is_rendered:
            self._render_last_frame()
            self._is_rendered = True
        return self._screen

    def render_rgb(self) -> Array:
        """Return the screen as a new RGB image."""
        self._machines["output_palette"] = range(len(RGB_PALETTE))
        self._render_last_frame()
        self._machines["output_palette"], self._is_rendered = GRAYSCALE_PALETTE, False
        return RGB_PALETTE[self._screen]

    def _render_last_frame(self) -> None:
        """Replay the last frame with rendering on. It is longer than a PPU frame, so it covers every pixel."""
        current_state, self._state[:] = bytes(self._state), self._previous_state
        _run_frame(self._machines, self._program, self._buttons, True)
        self._state[:] = current_state

    def save_state(self) -> None:
        """Save the emulator state for `restore_state`."""
        self._saved_state = bytes(self._state), self._previous_state, self._buttons

    def restore_state(self) -> None:
        """Restore the state that `save_state` saved."""
        self._state[:], self._previous_state, self._buttons = self._saved_state
        self._is_rendered = False
