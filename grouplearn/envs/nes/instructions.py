"""The 6502 instruction set, and ahead-of-time decoding of the program ROM.

An instruction has one to three bytes. The first, the opcode, selects an operation and an addressing mode. The mode
defines how the remaining bytes locate the operand.
"""

from enum import IntEnum

import numpy as np

from grouplearn.envs.nes.machine import INSTRUCTION_DTYPE, PROGRAM_START
from grouplearn.state import Array

ADDRESSING_MODES = (  # noqa: SIM905
    "implied immediate zero_page zero_page_x zero_page_y absolute absolute_x absolute_y indirect_x indirect_y"
).split()

# Each operation's opcode:cycles in each of `ADDRESSING_MODES`. Operations that end in _A act on the accumulator.
OPCODES = """
LDA  -     A9:2  A5:3  B5:4  -     AD:4  BD:4  B9:4  A1:6  B1:5
LDX  -     A2:2  A6:3  -     B6:4  AE:4  -     BE:4
LDY  -     A0:2  A4:3  B4:4  -     AC:4  BC:4
ORA  -     09:2  05:3  15:4  -     0D:4  1D:4  19:4  01:6  11:5
AND  -     29:2  25:3  35:4  -     2D:4  3D:4  39:4  21:6  31:5
EOR  -     49:2  45:3  55:4  -     4D:4  5D:4  59:4  41:6  51:5
ADC  -     69:2  65:3  75:4  -     6D:4  7D:4  79:4  61:6  71:5
SBC  -     E9:2  E5:3  F5:4  -     ED:4  FD:4  F9:4  E1:6  F1:5
CMP  -     C9:2  C5:3  D5:4  -     CD:4  DD:4  D9:4  C1:6  D1:5
CPX  -     E0:2  E4:3  -     -     EC:4
CPY  -     C0:2  C4:3  -     -     CC:4
BIT  -     -     24:3  -     -     2C:4
ASL  -     -     06:5  16:6  -     0E:6  1E:7
LSR  -     -     46:5  56:6  -     4E:6  5E:7
ROL  -     -     26:5  36:6  -     2E:6  3E:7
ROR  -     -     66:5  76:6  -     6E:6  7E:7
INC  -     -     E6:5  F6:6  -     EE:6  FE:7
DEC  -     -     C6:5  D6:6  -     CE:6  DE:7
STA  -     -     85:3  95:4  -     8D:4  9D:5  99:5  81:6  91:6
STX  -     -     86:3  -     96:4  8E:4
STY  -     -     84:3  94:4  -     8C:4
JMP  -     -     -     -     -     4C:3
JSR  -     -     -     -     -     20:6
JMP_POINTER  - - -     -     -     6C:5
"""
IMPLIED_OPCODES = """
ASL_A 0A:2  LSR_A 4A:2  ROL_A 2A:2  ROR_A 6A:2  INX E8:2  INY C8:2  DEX CA:2  DEY 88:2
TAX AA:2  TAY A8:2  TXA 8A:2  TYA 98:2  TSX BA:2  TXS 9A:2  PHA 48:3  PLA 68:4  PHP 08:3  PLP 28:4
RTS 60:6  RTI 40:6  CLC 18:2  SEC 38:2  CLV B8:2  CLI 58:2  SEI 78:2  CLD D8:2  SED F8:2  NOP EA:2
"""
# A branch's second byte is a signed offset, which is added to the program counter if the condition holds.
BRANCH_OPCODES = {
    "BPL": 0x10,
    "BMI": 0x30,
    "BVC": 0x50,
    "BVS": 0x70,
    "BCC": 0x90,
    "BCS": 0xB0,
    "BNE": 0xD0,
    "BEQ": 0xF0,
}


class Op(IntEnum):
    """The 6502's operations, by mnemonic. `cpu.run_instructions` implements them."""

    UNKNOWN = 0
    LDA, LDX, LDY, ORA, AND, EOR, ADC, SBC, CMP, CPX, CPY, BIT = range(1, 13)
    ASL, LSR, ROL, ROR, INC, DEC, STA, STX, STY, JMP, JSR, JMP_POINTER = range(13, 25)
    ASL_A, LSR_A, ROL_A, ROR_A, INX, INY, DEX, DEY, TAX, TAY, TXA, TYA, TSX, TXS = range(25, 39)
    PHA, PLA, PHP, PLP, RTS, RTI, CLC, SEC, CLV, CLI, SEI, CLD, SED, NOP = range(39, 53)
    BPL, BMI, BVC, BVS, BCC, BCS, BNE, BEQ = range(53, 61)
    # Pseudo-operations that end a busy-wait loop, so that its iterations can be counted instead of executed.
    IDLE, AWAIT_HIT, AWAIT_NO_HIT = range(61, 64)


# The bit flags of an instruction's `indexing` field.
ADD_X, ADD_Y, ZERO_PAGE, INDIRECT = 1, 2, 4, 8
INDEXING_BY_MODE = {
    "zero_page_x": ADD_X | ZERO_PAGE,
    "zero_page_y": ADD_Y | ZERO_PAGE,
    "absolute_x": ADD_X,
    "absolute_y": ADD_Y,
    "indirect_x": ADD_X | INDIRECT,
    "indirect_y": ADD_Y | INDIRECT,
}

# The machine code of LDA PPUSTATUS; AND #$40; BEQ (or BNE) back to the LDA. It polls the sprite 0 hit flag.
POLLING_LOOPS = {Op.AWAIT_HIT: bytes.fromhex("AD0220 2940 F0F9"), Op.AWAIT_NO_HIT: bytes.fromhex("AD0220 2940 D0F9")}
POLLING_LOOP_CYCLES = 9


def decode_program(memory: Array) -> Array:
    """Return the instruction that starts at each address of `memory`. The ROM is immutable, so it is decoded once."""
    by_opcode, is_immediate = _build_instruction_set()
    program, addresses = by_opcode[memory], np.arange(len(memory))
    second_bytes, third_bytes = np.roll(memory, -1), np.roll(memory, -2).astype(np.int64)
    program["operand"] = np.where(program["length"] == 3, second_bytes + 256 * third_bytes, second_bytes)
    # An immediate operand is the instruction's second byte, so it is decoded as a read from that byte's address.
    program["operand"][is_immediate[memory]] = addresses[is_immediate[memory]] + 1

    is_branch = np.isin(memory, list(BRANCH_OPCODES.values()))
    next_addresses = addresses[is_branch] + 2
    branch_targets = next_addresses + second_bytes[is_branch].astype(np.int8)
    program["operand"][is_branch] = branch_targets
    # The extra cycles of a taken branch. Across a page boundary, nes-py takes 3 and the hardware 2.
    program["extra_cycles"][is_branch] = np.where(branch_targets >> 8 == next_addresses >> 8, 1, 3)

    program["operation"][(program["operation"] == Op.JMP) & (program["operand"] == addresses)] = Op.IDLE
    for operation, loop_bytes in POLLING_LOOPS.items():
        branch_address = memory.tobytes().index(loop_bytes) + len(loop_bytes) - 2
        program["operation"][branch_address] = operation
    program["operation"][:PROGRAM_START] = Op.UNKNOWN  # RAM is mutable, so it cannot be decoded ahead of time
    return program


def _build_instruction_set() -> tuple[Array, Array]:
    """Return two arrays indexed by opcode: the instruction without its operand, and whether its mode is immediate."""
    by_opcode, is_immediate = np.zeros(256, INSTRUCTION_DTYPE), np.zeros(256, bool)
    tokens = IMPLIED_OPCODES.split()
    rows = [line.split() for line in OPCODES.strip().splitlines()] + [
        tokens[i : i + 2] for i in range(0, len(tokens), 2)
    ]
    for name, *cells in rows:
        for mode, cell in zip(ADDRESSING_MODES, cells, strict=False):
            if cell != "-":
                opcode, cycles = int(cell[:2], 16), int(cell[3:])
                length = 1 if mode == "implied" else 3 if mode.startswith("absolute") else 2
                # Crossing a page costs a cycle. The hardware exempts stores and read-modify-writes, and nes-py only
                # stores.
                extra_cycles = mode in ("absolute_x", "absolute_y", "indirect_y") and name != "STA"
                by_opcode[opcode] = Op[name], INDEXING_BY_MODE.get(mode, 0), cycles, length, 0, extra_cycles
                is_immediate[opcode] = mode == "immediate"
    for name, opcode in BRANCH_OPCODES.items():
        by_opcode[opcode] = Op[name], 0, 2, 2, 0, 0
    return by_opcode, is_immediate
