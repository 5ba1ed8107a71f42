"""n-step returns, which are computed before transitions are stored."""

from collections import deque
from collections.abc import Iterator

from grouplearn.replay.batch import Experience


class NStepAccumulator:
    """Combines consecutive transitions into transitions of `n_step` steps, with rewards discounted by `gamma`."""

    def __init__(self, n_step: int, gamma: float) -> None:
        self._n_step, self._gamma = n_step, gamma
        self._pending_transitions: deque[Experience] = deque()

    def add_transition(self, transition: Experience, done: bool) -> Iterator[Experience]:
        """Add the one-step `transition`, and yield the n-step transition that it completes, if any.

        If `done`, the episode has ended, so also yield all remaining transitions, which span fewer than n steps.
        """
        self._pending_transitions.append(transition)
        while len(self._pending_transitions) == self._n_step or (done and self._pending_transitions):
            n_step_return = 0.0
            for pending in reversed(self._pending_transitions):
                n_step_return = pending.reward + self._gamma * n_step_return
            oldest = self._pending_transitions.popleft()
            discount = transition.discount * self._gamma ** len(self._pending_transitions)
            yield Experience(oldest.obs, oldest.action, n_step_return, discount, transition.next_obs)
