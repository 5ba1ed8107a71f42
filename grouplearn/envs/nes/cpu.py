"""The CPU: an interpreter for the 8-bit 6502.

The 6502 has an accumulator A and the index registers X and Y. `pc` is the program counter, and the stack grows downward
in RAM from 0x1FF to 0x100. Instructions set the zero, negative, carry and overflow flags, which branches test.
"""

from grouplearn.envs.nes import bus, ppu
from grouplearn.envs.nes.instructions import ADD_X, ADD_Y, INDIRECT, POLLING_LOOP_CYCLES, ZERO_PAGE, Op
from grouplearn.envs.nes.machine import NMI_VECTOR, PROGRAM_START, RAM_SIZE
from grouplearn.state import Array
from grouplearn.utils.jit import Record, compile_kernel, to_int64

CARRY, ZERO, INTERRUPT_DISABLE, DECIMAL, BREAK, ALWAYS_SET, OVERFLOW, NEGATIVE = (1 << bit for bit in range(8))
INTERRUPT_CYCLES = 7


@compile_kernel
def _push_byte(nes: Record, value: int) -> None:
    nes.memory[0x100 | nes.sp & 0xFF] = value
    nes.sp = (nes.sp - 1) & 0xFF


@compile_kernel
def _pop_byte(nes: Record) -> int:
    nes.sp = (nes.sp + 1) & 0xFF
    return to_int64(nes.memory[0x100 | nes.sp])


@compile_kernel
def _read_pointer(nes: Record, address: int) -> int:
    """Return the little-endian 16-bit value at `address`. The high byte's address wraps within the page."""
    low, high = nes.memory[address & 0xFFFF], nes.memory[address & 0xFF00 | (address + 1) & 0xFF]
    return to_int64(low) | to_int64(high) << 8


# Nearly every instruction sets the zero and negative flags from its result, so they are evaluated lazily from the last
# `result`. No byte is both zero and negative, so bit 8 of `result` also means negative.
@compile_kernel
def _convert_flags_to_result(flags: int) -> int:
    """Return a `result` that encodes the zero and negative bits of `flags`."""
    return (flags & NEGATIVE) << 1 | (0 if flags & ZERO else 1)


@compile_kernel
def _pack_flags(stored_flags: int, result: int, carry: int) -> int:
    """Return the status register: zero and negative from `result`, `carry`, and the rest from `stored_flags`."""
    zero, negative = 0 if result & 0xFF else ZERO, NEGATIVE if result & 0x180 else 0
    return stored_flags & (INTERRUPT_DISABLE | DECIMAL | OVERFLOW) | ALWAYS_SET | zero | negative | carry


@compile_kernel
def handle_nmi(nes: Record) -> None:
    """Make the CPU of `nes` enter the non-maskable interrupt (NMI) handler, where the game computes each frame."""
    _push_byte(nes, nes.pc >> 8)
    _push_byte(nes, nes.pc)
    _push_byte(nes, nes.flags)
    nes.flags |= INTERRUPT_DISABLE
    nes.pc = _read_pointer(nes, to_int64(NMI_VECTOR))
    nes.next_cycle += INTERRUPT_CYCLES


@compile_kernel
def run_instructions(nes: Record, program: Array, last_cycle: int) -> None:
    """Execute on `nes` every instruction of the decoded `program` that starts at or before `last_cycle`.

    Each instruction takes effect in its first cycle.
    """
    a, x, y, pc, next_cycle = nes.a, nes.x, nes.y, nes.pc, nes.next_cycle
    result, carry = _convert_flags_to_result(nes.flags), nes.flags & CARRY
    while next_cycle <= last_cycle:
        instruction, start_cycle = program[pc & 0xFFFF], next_cycle
        op, address = instruction.operation, to_int64(instruction.operand)
        pc += instruction.length
        next_cycle += instruction.cycles

        indexing = instruction.indexing
        if indexing:
            index = x if indexing & ADD_X else y
            if indexing & INDIRECT and indexing & ADD_Y:
                address = _read_pointer(nes, address)
            if (address & 0xFF) + index > 0xFF:
                next_cycle += instruction.extra_cycles
            address = (address + index) & (0xFF if indexing & ZERO_PAGE else 0xFFFF)
            if indexing & INDIRECT and indexing & ADD_X:
                address = _read_pointer(nes, address & 0xFF)

        if RAM_SIZE <= address < PROGRAM_START:  # memory-mapped I/O
            if Op.STA <= op <= Op.STY:
                next_cycle += bus.write_byte(nes, address, a if op == Op.STA else x if op == Op.STX else y, start_cycle)
                continue
            value = bus.read_byte(nes, address, start_cycle)
        else:
            value = to_int64(nes.memory[address & 0xFFFF])
        ram_address = address & (RAM_SIZE - 1)  # the game never writes to its cartridge

        # Loads, stores and register transfers.
        if op == Op.LDA:
            a = result = value
        elif op == Op.LDX:
            x = result = value
        elif op == Op.LDY:
            y = result = value
        elif op == Op.STA:
            nes.memory[ram_address] = a
        elif op == Op.STX:
            nes.memory[ram_address] = x
        elif op == Op.STY:
            nes.memory[ram_address] = y
        elif op == Op.TAX:
            x = result = a
        elif op == Op.TAY:
            y = result = a
        elif op == Op.TXA:
            a = result = x
        elif op == Op.TYA:
            a = result = y
        elif op == Op.TSX:
            x = result = nes.sp
        elif op == Op.TXS:
            nes.sp = x

        # Arithmetic and logic. SBC adds the operand's complement. A comparison subtracts, but sets only the flags.
        elif op == Op.ADC or op == Op.SBC:
            addend = value if op == Op.ADC else value ^ 0xFF
            total = a + addend + carry
            signed_overflow = (a ^ total) & (addend ^ total) & 0x80
            nes.flags = nes.flags & ~OVERFLOW | signed_overflow >> 1
            a, result, carry = total & 0xFF, total & 0xFF, total >> 8
        elif op == Op.CMP:
            result, carry = (a - value) & 0xFF, int(a >= value)
        elif op == Op.CPX:
            result, carry = (x - value) & 0xFF, int(x >= value)
        elif op == Op.CPY:
            result, carry = (y - value) & 0xFF, int(y >= value)
        elif op == Op.AND:
            a = result = a & value
        elif op == Op.ORA:
            a = result = a | value
        elif op == Op.EOR:
            a = result = a ^ value
        elif op == Op.BIT:  # sets Z from A & value, and copies bits 7 and 6 of value to N and V
            result = (value & 0x80) << 1 | int(a & value != 0)
            nes.flags = nes.flags & ~OVERFLOW | value & OVERFLOW

        # Increments and decrements.
        elif op == Op.INC:
            nes.memory[ram_address] = result = (value + 1) & 0xFF
        elif op == Op.DEC:
            nes.memory[ram_address] = result = (value - 1) & 0xFF
        elif op == Op.INX:
            x = result = (x + 1) & 0xFF
        elif op == Op.INY:
            y = result = (y + 1) & 0xFF
        elif op == Op.DEX:
            x = result = (x - 1) & 0xFF
        elif op == Op.DEY:
            y = result = (y - 1) & 0xFF

        # Shifts move one bit into the carry flag. Rotations also shift the previous carry in.
        elif op == Op.ASL_A:
            result, carry = a << 1 & 0xFF, a >> 7
            a = result
        elif op == Op.LSR_A:
            result, carry = a >> 1, a & 1
            a = result
        elif op == Op.ROL_A:
            result, carry = a << 1 & 0xFF | carry, a >> 7
            a = result
        elif op == Op.ROR_A:
            result, carry = a >> 1 | carry << 7, a & 1
            a = result
        elif op == Op.ASL:
            result, carry = value << 1 & 0xFF, value >> 7
            nes.memory[ram_address] = result
        elif op == Op.LSR:
            result, carry = value >> 1, value & 1
            nes.memory[ram_address] = result
        elif op == Op.ROL:
            result, carry = value << 1 & 0xFF | carry, value >> 7
            nes.memory[ram_address] = result
        elif op == Op.ROR:
            result, carry = value >> 1 | carry << 7, value & 1
            nes.memory[ram_address] = result

        # Conditional branches on the zero, negative, carry and overflow flags.
        elif op == Op.BNE:
            if result & 0xFF:
                pc, next_cycle = address, next_cycle + instruction.extra_cycles
        elif op == Op.BEQ:
            if not result & 0xFF:
                pc, next_cycle = address, next_cycle + instruction.extra_cycles
        elif op == Op.BPL:
            if not result & 0x180:
                pc, next_cycle = address, next_cycle + instruction.extra_cycles
        elif op == Op.BMI:
            if result & 0x180:
                pc, next_cycle = address, next_cycle + instruction.extra_cycles
        elif op == Op.BCC:
            if not carry:
                pc, next_cycle = address, next_cycle + instruction.extra_cycles
        elif op == Op.BCS:
            if carry:
                pc, next_cycle = address, next_cycle + instruction.extra_cycles
        elif op == Op.BVC:
            if not nes.flags & OVERFLOW:
                pc, next_cycle = address, next_cycle + instruction.extra_cycles
        elif op == Op.BVS:
            if nes.flags & OVERFLOW:
                pc, next_cycle = address, next_cycle + instruction.extra_cycles

        # Jumps, subroutine calls, and returns from a subroutine or an interrupt.
        elif op == Op.JMP:
            pc = address
        elif op == Op.JMP_POINTER:
            pc = _read_pointer(nes, address)
        elif op == Op.JSR:
            _push_byte(nes, (pc - 1) >> 8)
            _push_byte(nes, pc - 1)
            pc = address
        elif op == Op.RTS:
            pc = (_pop_byte(nes) | _pop_byte(nes) << 8) + 1
        elif op == Op.RTI:
            nes.flags = _pop_byte(nes)
            result, carry = _convert_flags_to_result(nes.flags), nes.flags & CARRY
            pc = _pop_byte(nes) | _pop_byte(nes) << 8

        # Stack operations on A and the flags.
        elif op == Op.PHA:
            _push_byte(nes, a)
        elif op == Op.PLA:
            a = result = _pop_byte(nes)
        elif op == Op.PHP:
            _push_byte(nes, _pack_flags(nes.flags, result, carry) | BREAK)
        elif op == Op.PLP:
            nes.flags = _pop_byte(nes)
            result, carry = _convert_flags_to_result(nes.flags), nes.flags & CARRY

        # Clear or set a flag.
        elif op == Op.CLC:
            carry = 0
        elif op == Op.SEC:
            carry = 1
        elif op == Op.CLV:
            nes.flags &= ~OVERFLOW
        elif op == Op.CLI:
            nes.flags &= ~INTERRUPT_DISABLE
        elif op == Op.SEI:
            nes.flags |= INTERRUPT_DISABLE
        elif op == Op.CLD:
            nes.flags &= ~DECIMAL
        elif op == Op.SED:
            nes.flags |= DECIMAL

        # Busy-wait loops. Iterations that cannot change the state are skipped.
        elif op == Op.IDLE:
            pc = address
            next_cycle = start_cycle + ((last_cycle - start_cycle) // instruction.cycles + 1) * instruction.cycles
        elif op == Op.AWAIT_HIT or op == Op.AWAIT_NO_HIT:
            saw_hit = result & 0xFF != 0
            if saw_hit != (op == Op.AWAIT_HIT):
                pc, next_cycle = address, next_cycle + instruction.extra_cycles
                if saw_hit == nes.sprite_zero_hit:
                    skippable_cycles = min(ppu.compute_sprite_zero_stable_dot(nes) // 3, last_cycle) - next_cycle
                    next_cycle += max(0, skippable_cycles) // POLLING_LOOP_CYCLES * POLLING_LOOP_CYCLES
        elif op != Op.NOP:
            raise RuntimeError("The program reached an opcode that the emulator does not implement.")

    nes.a, nes.x, nes.y, nes.pc, nes.next_cycle = a, x, y, pc, next_cycle
    nes.flags = _pack_flags(nes.flags, result, carry)
