"""The emulator's whole state as one NumPy record, which every kernel takes as `nes`."""

import numpy as np

WIDTH, HEIGHT = 256, 240
RAM_SIZE = 0x800
PROGRAM_START = 0x8000  # the program ROM fills the upper half of the CPU's address space
TILES_PER_LINE = WIDTH // 8 + 1  # a scrolled scanline overlaps one more tile

# These addresses hold the entry points after a reset and after a non-maskable interrupt (NMI).
RESET_VECTOR, NMI_VECTOR = 0xFFFC, 0xFFFA

INSTRUCTION_DTYPE = np.dtype(
    [
        ("operation", np.uint8),
        ("indexing", np.uint8),  # bit flags for how X or Y turns `operand` into the effective address
        ("cycles", np.uint8),
        ("length", np.uint8),  # in bytes
        ("operand", np.uint16),
        ("extra_cycles", np.uint16),  # added if indexing crosses a 256-byte page, or if a branch is taken
    ]
)


def _build_int64_fields(names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names.split()]


MACHINE_DTYPE = np.dtype(
    [
        # CPU registers. `flags` is the status register P, and the next instruction starts in `next_cycle`.
        *_build_int64_fields("a x y sp pc flags next_cycle"),
        ("frame_end_cycle", np.int64),
        # Controller 1: the pressed buttons, those that the game has not read yet, and the strobe bit.
        *_build_int64_fields("buttons shift_register strobe"),
        # PPU position: the dots since power-on, the scanline, and the number of its dots that are complete.
        *_build_int64_fields("dot_count scanline dot is_odd_frame"),
        # PPU registers. NES documentation calls `vram_address` v, `temp_address` t and `write_toggle` w.
        *_build_int64_fields("ppu_control rendering_enabled vram_address temp_address fine_x write_toggle read_buffer"),
        # PPU status flags and the NMI line.
        *_build_int64_fields("in_vblank sprite_zero_hit nmi_pending"),
        # A bitmask of this scanline's sprites, and whether their patterns were fetched during sprite evaluation.
        ("selected_sprites", np.uint64),
        ("sprites_fetched", np.int64),
        ("sprites_by_scanline", np.uint64, HEIGHT),
        ("oam", np.uint8, 256),  # object attribute memory: y, tile, attributes and x of 64 sprites
        ("nametables", np.uint8, 0x800),  # two screens side by side, each with tile indices and an attribute table
        ("palette", np.uint8, 32),
        # The CPU's address space, starting with RAM. No later field holds mutable game state.
        ("memory", np.uint8, 0x10000),
        ("pattern_tables", np.uint8, 0x2000),  # per 8 × 8 tile: 8 bytes of low bit plane, then 8 of high
        ("expanded_patterns", np.uint64, 0x2000),  # `pattern_tables` with each bit expanded to a byte
        # Renderer settings and buffers.
        ("renders_screen", np.int64),
        ("output_palette", np.uint8, 64),  # the byte written to `screen` for each NES color
        ("line_pixels", np.uint64, TILES_PER_LINE),
        ("line_opaque", np.uint64, TILES_PER_LINE),
        ("screen", np.uint8, HEIGHT * WIDTH),
    ]
)
# The length of the record's prefix that a save state copies: everything up to the end of RAM.
STATE_BYTES = MACHINE_DTYPE.fields["memory"][1] + RAM_SIZE  # type: ignore[index]
