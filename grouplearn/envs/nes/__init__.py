"""An NES emulator in Numba. It implements only the hardware that Super Mario Bros uses, without audio.

The CPU (a 6502) runs the game's program. The PPU (picture processing unit) outputs the screen at one pixel per *dot*,
its clock cycle, and runs three dots per CPU cycle. They communicate through memory-mapped registers (`bus`).

The CPU runs ahead, and the PPU catches up when one of its registers is accessed. Pixels are rendered only for frames
whose screen is requested. Where nes-py's timing differs from the hardware's, this emulator follows nes-py, so that both
produce the same RAM and screen. `reference` wraps nes-py in the same interface.

Read `emulator` first, then `machine`, `cpu` and `ppu`.
"""
