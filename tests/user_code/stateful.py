"""Stateful plug-ins of each type. Most define no `state()`, and so depend on automatic checkpointing."""

import itertools
import logging
import queue
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from grouplearn.training.schedules import WinRate
from grouplearn.training.sharing import Private

CALL_COUNT = 0
HISTORY = []


class Decay:
    def __init__(self):
        self.state, self.logger = 1.0, logging.getLogger(__name__)

    def __call__(self, progress):
        self.state *= 0.98
        self.logger.debug("decayed")
        return self.state


class IteratorDecay:
    def __init__(self):
        self.counter, self.count = itertools.count(1), 0

    def __call__(self, progress):
        self.count = next(self.counter)
        return 0.98**self.count


class StateDictDecay(IteratorDecay):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count, self.counter = state["count"], itertools.count(state["count"] + 1)


class ExplicitDecay(IteratorDecay):
    state, load = StateDictDecay.state_dict, StateDictDecay.load_state_dict


class InheritsState(WinRate):
    """The inherited `state()` does not include `epsilon`."""

    epsilon = 1.0

    def __call__(self, progress):
        self.epsilon *= 0.7
        return self.epsilon


class ClassCounter:
    count = 0

    def __call__(self, progress):
        type(self).count += 1
        return 0.98**self.count


def decay_by_global(progress):
    global CALL_COUNT
    CALL_COUNT += 1
    return 0.98**CALL_COUNT


def decay_by_module_list(progress, lengths=[]):  # noqa: B006
    HISTORY.append(1)
    lengths.append(len(HISTORY))
    return 0.999 ** sum(lengths)


def build_closure():
    epsilon = 1.0

    def decay(progress):
        nonlocal epsilon
        epsilon *= 0.98
        return epsilon

    return decay


decay_by_closure = build_closure()


def draw_from_globals(progress):
    return random.random() * np.random.random()


class Phases:
    """Keeps a bound method, the list `progress.own_steps` and a generator that it creates on first use."""

    def __init__(self):
        self.phase = self.start

    def start(self, progress):
        self.own_steps, self.sample_uniform, self.phase = (
            progress.own_steps,
            np.random.default_rng(1).random,
            self.decay,
        )
        return 1.0

    def decay(self, progress):
        return self.sample_uniform() / (1 + sum(self.own_steps) / 50)

    def __call__(self, progress):
        return self.phase(progress)


class Views:
    """Writes through views that it creates on first use, and through a queue."""

    def __init__(self):
        self.table, self.rows, self.queue = np.ones((2, 3)), None, queue.Queue()
        self.queue.put(0.98)

    def __call__(self, progress):
        if self.rows is None:
            self.other = np.ones(2)
            self.rows = [self.table[1, ::-2], self.other[1:]]
        factor = self.queue.get()
        self.queue.put(factor * 0.9999)
        for row in self.rows:
            row *= factor
        return self.table.min() * self.other.min()


@dataclass(slots=True)
class Arm:
    pull_count: int = 0
    lengths: deque = field(default_factory=lambda: deque(maxlen=2))


class BanditSelector:
    def __init__(self):
        self.arms, self.rng = defaultdict(Arm), random.Random(0)

    def __call__(self, progress, rng):
        if progress.episode:
            self.arms[progress.actor].pull_count += 1
            self.arms[progress.actor].lengths.append(progress.history.length.mean(1))
        total = sum(arm.pull_count + sum(arm.lengths) for arm in self.arms.values())
        return int(total + 7 * self.rng.random()) % 2


class OrderedSampler:
    feedback = None

    def __init__(self, buffer):
        self.buffer, self.cursor = buffer, 0

    def available(self):
        return self.buffer.size

    def begin_episode(self, progress):
        pass

    def sample(self, into):
        self.cursor += 7
        into[:] = self.buffer.table[(self.cursor + np.arange(len(into))) % self.buffer.size]


class DelayedSharing(Private):
    """Delays transitions, alternates between two replay buffers, and samples sequentially."""

    def connect(self, wiring):
        self.queue, self.memories = deque(), [wiring.new_memory() for _ in wiring.learners]
        self.next_buffer = self.memories[0]
        return [OrderedSampler(buffer) for buffer in self.memories]

    def store(self, actor, experience):
        self.queue.append(experience)
        if len(self.queue) > 5:
            self.next_buffer.add(self.queue.popleft())
            self.next_buffer = self.memories[self.next_buffer is self.memories[0]]


class LeastUsedAction:
    def __init__(self):
        self.counts = Counter()

    def __call__(self, ballot):
        action = max(ballot.legal, key=lambda action: ballot.margins[action] - self.counts[action] ** 0.5)
        self.counts[action] += 1 + action
        return action, [int(action == voter) for voter in range(len(ballot.margins))]


class SixthEpisode:
    def __init__(self):
        self.seen = set()

    def __call__(self, progress, evaluator):
        self.seen.add((progress.episode, progress.steps))
        return len(self.seen) == 6


@dataclass
class ConstantEpsilon:
    """Has no state. `dataclass` generates its other methods."""

    epsilon: float = 0.5

    def __call__(self, progress):
        return self.epsilon


class Holder:
    """A schedule whose attributes a test sets."""

    def __call__(self, progress):
        return 1.0
