"""A seeded random sample of the vector observations that a run visits."""

import numpy as np

from grouplearn.state import Array, State

MAX_PENDING_OBSERVATIONS = 4096  # bounds the memory use between two subsamplings, however long an episode is


class ObservationSampler:
    """Draws up to `sample_size` observations with `rng`, such that every step of the run is equally likely.

    It retains one observation per `stride` steps. On reaching twice `sample_size`, it keeps a random one of each
    consecutive pair and doubles the stride, so its memory use is bounded.
    """

    def __init__(self, sample_size: int, rng: np.random.Generator) -> None:
        self._sample_size, self._rng = sample_size, rng
        self._pending_observations: list[Array] = []
        self._retained_observations: list[Array] = []
        self._stride, self._skip_count = 1, 0

    def add_observation(self, obs: Array) -> None:
        """Queue `obs` for the next subsampling."""
        self._pending_observations.append(obs)
        if len(self._pending_observations) == MAX_PENDING_OBSERVATIONS:
            self.subsample_pending()

    def subsample_pending(self) -> None:
        """Retain one queued observation per stride. Call this before `sample_observations` or `state`."""
        self._retained_observations += self._pending_observations[self._skip_count :: self._stride]
        self._skip_count = (self._skip_count - len(self._pending_observations)) % self._stride
        self._pending_observations.clear()
        while len(self._retained_observations) >= 2 * self._sample_size:
            pair_count = len(self._retained_observations) // 2
            indices = 2 * np.arange(pair_count) + self._rng.integers(2, size=pair_count)
            self._retained_observations = [self._retained_observations[index] for index in indices]
            self._stride *= 2

    def sample_observations(self) -> Array:
        """Return up to `sample_size` of the retained observations, in random order."""
        return self._rng.permutation(np.array(self._retained_observations, np.float32))[: self._sample_size]

    def state(self) -> State:
        """Return the checkpoint state."""
        return {
            "stride": self._stride,
            "skip": self._skip_count,
            "kept": np.array(self._retained_observations, np.float32),
            "rng": self._rng.bit_generator.state,
        }

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        self._stride, self._skip_count = state["stride"], state["skip"]
        self._retained_observations = list(state["kept"])
        self._rng.bit_generator.state = state["rng"]
