"""Tests of replay buffers and samplers against reference implementations and expected distributions."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from grouplearn.envs.base import Spaces
from grouplearn.replay.batch import Batch, Experience, RowLayout
from grouplearn.replay.buffer import FrameReplayBuffer, ReplayBuffer
from grouplearn.replay.frame_store import FrameStore
from grouplearn.replay.n_step import NStepAccumulator
from grouplearn.replay.prioritized import PrioritizedSampler
from grouplearn.replay.samplers import MixedSampler
from grouplearn.replay.uniform import UniformSampler
from grouplearn.settings import ReplaySettings

SCALAR_LAYOUT = RowLayout(1)
# Each episode is (length, whether it terminates, the acting agent's index).
EPISODES = st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.integers(0, 1)), min_size=1, max_size=12)


def build_numbered_buffer(capacity, numbers):
    """Return a buffer with one transition for each of `numbers`, which is its observation and its reward."""
    buffer = ReplayBuffer(capacity, SCALAR_LAYOUT)
    for number in numbers:
        buffer.add((np.array([number]), 0, number, 0.9, np.array([number + 1])))
    return buffer


def sample_batch(sampler, row_count):
    batch = Batch(row_count, SCALAR_LAYOUT)
    sampler.sample(batch.rows)
    return batch


def make_rng(seed=0):
    return np.random.default_rng(seed)


@given(capacity=st.integers(1, 9), added_count=st.integers(1, 30), voter_count=st.integers(1, 3))
def test_buffer_holds_latest_transitions(capacity, added_count, voter_count):
    layout = RowLayout(2, voter_count)
    buffer, reference = ReplayBuffer(capacity, layout), deque(maxlen=capacity)
    for index in range(added_count):
        votes = [(index >> bit) & 1 for bit in range(voter_count)]
        buffer.add(
            (
                np.array([index, -index]),
                votes if voter_count > 1 else votes[0],
                index / 2,
                0.5,
                np.array([index + 1, 7]),
            )
        )
        reference.append((index, -index, index + 1, 7, index / 2, 0.5, 1, *votes))
    assert sorted(map(tuple, buffer.table[: buffer.size, : layout.origin_column].tolist())) == list(reference)


@pytest.mark.parametrize("added_count", [7, 25])
def test_uniform_sampler_is_uniform_over_stored_transitions(added_count):
    sampler = UniformSampler(build_numbered_buffer(10, range(added_count)), make_rng())
    values, counts = np.unique([sample_batch(sampler, 50).reward for _ in range(200)], return_counts=True)
    assert values.tolist() == list(range(added_count))[-10:]
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("capacity", [2, 8, 11])
def test_prioritized_sampler_follows_priorities(capacity):
    sampler = PrioritizedSampler(
        build_numbered_buffer(capacity, range(capacity)),
        make_rng(),
        ReplaySettings(beta_steps=10),
        SCALAR_LAYOUT.weight_column,
    )
    td_errors = make_rng(1).normal(0, 3, capacity).astype("f")
    sampler.feedback(td_errors[sample_batch(sampler, 500).reward.astype(int)])
    sampler.begin_episode(SimpleNamespace(steps=5))
    batches = [sample_batch(sampler, 5000) for _ in range(100)]
    probabilities = np.abs(td_errors.astype(float)) ** 0.6 / (np.abs(td_errors.astype(float)) ** 0.6).sum()
    counts = np.array([np.bincount(batch.reward.astype(int)) for batch in batches])
    assert np.abs(counts - 5000 * probabilities).max() < 2  # stratified: only a row's first and last range are random
    pairs = np.array([sample_batch(sampler, 2).reward for _ in range(2000)], int)
    assert stats.chisquare(np.bincount(pairs.ravel()), probabilities * pairs.size).pvalue > 0.01
    batch = batches[0]
    weights = (capacity * probabilities) ** -0.7  # beta is halfway from 0.4 to 1
    np.testing.assert_allclose(batch.weight, (weights / weights.max())[batch.reward.astype(int)], rtol=1e-4)


@pytest.mark.parametrize("beta_steps", [1000, None])
def test_beta_anneals_from_first_update_across_checkpoint(beta_steps):
    def make_sampler():
        settings = ReplaySettings(alpha=1.0, beta_steps=beta_steps)
        return PrioritizedSampler(build_numbered_buffer(2, range(2)), make_rng(), settings, SCALAR_LAYOUT.weight_column)

    def measure_beta(sampler, steps):
        sampler.begin_episode(SimpleNamespace(steps=steps, fraction_done=steps / 1000))
        return -np.log2(sample_batch(sampler, 30).weight.min())  # one priority is twice the other

    sampler, resumed = make_sampler(), make_sampler()
    for steps in (0, 300, 600):  # the warm-up
        sampler.begin_episode(SimpleNamespace(steps=steps, fraction_done=steps / 1000))
    sampler.feedback(1 + sample_batch(sampler, 30).reward)
    resumed.load(sampler.state())
    betas = [measure_beta(resumed, steps) for steps in (600, 800, 1000, 2000)]
    assert betas == pytest.approx([0.4, 0.7, 1, 1], abs=1e-4)


def test_new_transitions_get_max_priority_and_priorities_are_per_sampler():
    buffer = build_numbered_buffer(4, range(4))
    first, second = (
        PrioritizedSampler(buffer, make_rng(seed), ReplaySettings(alpha=1.0), SCALAR_LAYOUT.weight_column)
        for seed in (0, 1)
    )
    first.feedback(np.array([0, 5, 0, 0], "f")[sample_batch(first, 200).reward.astype(int)])
    buffer.add((np.zeros(1), 0, 9, 0.9, np.zeros(1)))  # overwrites row 0
    values, counts = np.unique(sample_batch(first, 4000).reward, return_counts=True)
    assert values.tolist() == [1, 9]
    assert stats.chisquare(counts).pvalue > 0.01
    assert set(sample_batch(second, 200).reward) == {1, 2, 3, 9}


def test_mixed_sampler_keeps_agent_fraction_and_weights_other_buffers_by_size():
    buffers = [build_numbered_buffer(50, numbers) for numbers in ([0] * 10, [1] * 5, [2] * 30)]
    sampler = MixedSampler([UniformSampler(buffer, make_rng()) for buffer in buffers], 1, 0.75, make_rng())
    batches = np.array([sample_batch(sampler, 32).reward for _ in range(500)])
    assert ((batches == 1).sum(1) == 24).all()
    assert stats.binomtest((batches == 0).sum(), 8 * 500, 0.25).pvalue > 0.01


@pytest.mark.parametrize("agent_index", [0, 1])
def test_mixed_sampler_falls_back_to_nonempty_buffer(agent_index):
    samplers = [UniformSampler(build_numbered_buffer(5, numbers), make_rng()) for numbers in ([3], [])]
    assert set(sample_batch(MixedSampler(samplers, agent_index, 0.75, make_rng()), 8).reward) == {3}


def test_mixed_sampler_routes_td_errors_to_source_rows():
    children = [
        PrioritizedSampler(
            build_numbered_buffer(2, [start, start + 1]),
            make_rng(start),
            ReplaySettings(alpha=1.0),
            SCALAR_LAYOUT.weight_column,
        )
        for start in (0, 2)
    ]
    sampler = MixedSampler(children, 0, 0.5, make_rng())
    sampler.feedback(np.array([0, 1, 1, 0], "f")[sample_batch(sampler, 64).reward.astype(int)])
    assert set(sample_batch(sampler, 64).reward) == {1, 2}


@given(episodes=EPISODES, n_step=st.integers(1, 5))
def test_n_step_returns_match_reference_sum(episodes, n_step):
    stored, expected, rng = [], [], make_rng()
    accumulator = NStepAccumulator(n_step, 0.9)
    for episode_index, (length, terminated, _) in enumerate(episodes):
        rewards = rng.normal(size=length)
        for t in range(length):
            done = t == length - 1
            transition = Experience(
                (episode_index, t), t % 2, rewards[t], 0 if done and terminated else 0.9, (episode_index, t + 1)
            )
            stored += accumulator.add_transition(transition, done)
            step_count = min(n_step, length - t)
            n_step_return = pytest.approx(sum(0.9**i * rewards[t + i] for i in range(step_count)))
            discount = pytest.approx(0 if terminated and t + step_count == length else 0.9**step_count)
            expected.append(((episode_index, t), t % 2, n_step_return, discount, (episode_index, t + step_count)))
        assert stored == expected  # no transition is pending when the next episode starts


def generate_image_transitions(episodes, rng, level_count):
    """Yield (acting agent's index, transition, done) for each step of `episodes`, with stacks of 4 random frames."""
    for length, terminated, acting_index in episodes:
        obs = rng.integers(level_count, size=(1, 2, 2), dtype=np.uint8).repeat(4, 0)
        for t in range(length):
            next_obs = np.concatenate([obs[1:], rng.integers(level_count, size=(1, 2, 2), dtype=np.uint8)])
            done = t == length - 1
            yield acting_index, Experience(obs, t % 2, float(t), 0 if done and terminated else 0.5, next_obs), done
            obs = next_obs


@given(
    episodes=EPISODES,
    capacity=st.integers(1, 20),
    n_step=st.integers(1, 3),
    is_private=st.booleans(),
    level_count=st.sampled_from([2, 256]),
    device=st.sampled_from(["cpu", "cpu:0"]),  # "cpu:0" selects the torch pool, as a GPU does
)
def test_frame_buffer_matches_reference_buffer(episodes, capacity, n_step, is_private, level_count, device):
    """Covers episode ends, wraparound, changes of acting agent, duplicate frames, pool growth and checkpoints."""
    layout, reference = RowLayout(4), [deque(maxlen=capacity) for _ in range(2)]

    def build_buffers():
        store = FrameStore((4, 2, 2), 2, n_step, device)
        return store, [FrameReplayBuffer(capacity, layout, store) for _ in range(2)]

    def store_transition(transition):
        buffers[acting_index * is_private].add(transition)
        reference[acting_index * is_private].append(transition)

    store, buffers = build_buffers()
    accumulator = NStepAccumulator(n_step, 0.5)
    for acting_index, transition, done in generate_image_transitions(episodes, make_rng(), level_count):
        for n_step_transition in accumulator.add_transition(transition, done):
            store_transition(n_step_transition)
        if done and acting_index:
            old_components, (store, buffers) = [store, *buffers], build_buffers()
            for source, target in zip(old_components, [store, *buffers], strict=True):
                target.load(source.state())
    for buffer, expected in zip(buffers, reference, strict=True):
        if expected:
            batch = Batch(buffer.size, layout)
            batch.rows[:] = np.roll(buffer.table[: buffer.size], -buffer.added_count, 0)
            store.attach_frames(batch)
            obs, next_obs = np.split(batch.frames[batch.frame_indices], 2, 1) if device == "cpu" else batch.images
            actual = np.asarray(obs), batch.action, batch.reward, batch.discount, np.asarray(next_obs)
            np.testing.assert_equal(actual, tuple(map(np.array, zip(*expected, strict=True))))


def test_frames_are_deduplicated_and_mario_buffer_fits_in_ram():
    store = FrameStore((4, 2, 2), Spaces((4, 2, 2), 2, stack=4).compute_frame_capacity(1000), 1, "cpu")
    buffer, initial_capacity = FrameReplayBuffer(1000, RowLayout(4), store), len(store._pool)
    for _, transition, _ in generate_image_transitions([(40, True, 0)] * 80, make_rng(), 256):
        buffer.add(transition)
    assert 1000 < len(store.state()["references"]) <= 1000 + 25 + 8
    assert len(store._pool) == initial_capacity
    mario_frame_bytes = Spaces((4, 84, 84), 2, stack=4).compute_frame_capacity(200_000) * 84 * 84
    assert mario_frame_bytes + 200_000 * 4 * RowLayout(4).width <= 1.6e9


@pytest.mark.parametrize("prioritized", [False, True])
def test_samplers_reject_noncontiguous_output(prioritized):
    buffer, rows = build_numbered_buffer(4, range(4)), Batch(8, SCALAR_LAYOUT).rows
    sampler = (
        PrioritizedSampler(buffer, make_rng(), ReplaySettings(beta_steps=10), SCALAR_LAYOUT.weight_column)
        if prioritized
        else UniformSampler(buffer, make_rng())
    )
    for view in (rows[::2], rows[:4][::-1], rows[:, :3]):
        with pytest.raises(ValueError, match="consecutive rows"):
            sampler.sample(view)
