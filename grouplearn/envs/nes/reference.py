"""An adapter for nes-py, the reference against which `NesEmulator` is tested."""

from pathlib import Path

from nes_py import NESEnv

from grouplearn.state import Array


class NesPyEmulator:
    """nes-py, running the iNES file at `rom_path`. It implements `mario.level.Emulator`."""

    def __init__(self, rom_path: Path) -> None:
        self._nes = NESEnv(str(rom_path))
        self._nes.reset()
        self.ram: memoryview = self._nes.ram.data

    def advance_frame(self, buttons: int, will_render: bool = False) -> None:
        """Emulate one frame with the bitmask `buttons` pressed. nes-py always renders, so `will_render` is ignored."""
        self._nes._frame_advance(buttons)

    def render_grayscale(self) -> Array:
        """Return the screen as a grayscale image."""
        return self._nes.observation("grayscale")

    def render_rgb(self) -> Array:
        """Return the screen as a new RGB image."""
        return self._nes.screen.copy()  # nes-py overwrites its screen buffer in each frame

    def save_state(self) -> None:
        """Save the emulator state for `restore_state`."""
        self._nes._backup()

    def restore_state(self) -> None:
        """Restore the state that `save_state` saved."""
        self._nes._restore()
