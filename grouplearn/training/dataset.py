"""Reads a local Minari dataset, and converts its episodes to the formats that learners use. Nothing is downloaded."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from grouplearn.envs.adapter.actions import ACTION_MASK_KEY, validate_mask
from grouplearn.envs.base import Env, Spaces
from grouplearn.replay.batch import with_mask
from grouplearn.state import Array
from grouplearn.utils.errors import UsageError
from grouplearn.utils.extras import require_module

SOURCE_AGENT_KEY = "source_agent"  # in the infos of an exported episode: the acting agent's roster index
AGENTS_KEY = "grouplearn_agents"  # in the metadata of an exported dataset: the agents' names
ACTION_TOLERANCE = 1e-3  # how far a normalized continuous action may exceed [−1, 1], by rounding


class DatasetEpisode(NamedTuple):
    """One episode of T steps, in the learners' formats."""

    observations: Sequence[Array]  # T + 1, with their action masks attached
    actions: Sequence[Any]  # indices, or continuous actions normalized to [−1, 1]
    rewards: list[float]
    terminations: list[bool]
    source_agent: int | None  # the index in `OfflineDataset.agent_names`


def get_dataset_directory(dataset_id: str) -> Path:
    """Return the directory that Minari uses for `dataset_id`. Raise UsageError if the id is malformed."""
    for module in ("minari", "h5py"):
        require_module(module)
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    try:
        parse_dataset_id(dataset_id)
    except (TypeError, ValueError):  # TypeError: the id has no version
        raise UsageError(
            f"'{dataset_id}' is not a Minari dataset id. Expected [NAMESPACE/]NAME-vN, such as cartpole/replay-v0."
        ) from None
    return get_dataset_path(dataset_id)


def compute_dataset_digest(dataset_id: str) -> str:
    """Return a hash of the files of the local dataset `dataset_id`."""
    directory, hasher = get_dataset_directory(dataset_id) / "data", hashlib.sha256()
    for path in sorted(filter(Path.is_file, directory.rglob("*"))):
        with path.open("rb") as file:
            hasher.update(bytes(path.relative_to(directory)) + hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()[:16]


def format_dataset_key(dataset_id: str) -> str:
    """Return the name under which a run's provenance lists the digest of `dataset_id`, among its modules."""
    return f"dataset={dataset_id}"


def build_observation_space(spaces: Spaces) -> gym.spaces.Box:
    """Return the space of the observations that learners receive in an environment with `spaces`."""
    if spaces.has_images:
        return gym.spaces.Box(0, 255, spaces.obs_shape, np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, spaces.obs_shape, np.float32)


class OfflineDataset:
    """The local Minari dataset `dataset_id`, for agents that are evaluated in `env`.

    The constructor raises UsageError if the dataset is missing, unreadable or empty, or has other spaces than `env`.
    """

    def __init__(self, dataset_id: str, env: Env) -> None:
        self.id, self._spaces, directory = dataset_id, Spaces.from_env(env), get_dataset_directory(dataset_id)
        import minari

        try:
            self._dataset = minari.load_dataset(dataset_id, download=False)
            self.episode_count, self.step_count = int(self._dataset.total_episodes), int(self._dataset.total_steps)
        except FileNotFoundError:
            raise UsageError(
                f"dataset={dataset_id} does not exist: there is no {directory}. Run `minari list local` for the local "
                f"datasets or `minari download {dataset_id}`, or set MINARI_DATASETS_PATH."
            ) from None
        except (AssertionError, ImportError, KeyError, OSError, ValueError) as error:
            raise UsageError(f"dataset={dataset_id} cannot be read from {directory}: {error}") from None
        if not self.step_count:
            raise UsageError(f"dataset={dataset_id} has no steps.")
        self.agent_names: list[str] | None = self._dataset.storage.metadata.get(AGENTS_KEY)
        self._transforms = self._find_observation_transforms(env)
        self._validate_action_space(env)

    def iterate_episodes(self) -> Iterator[DatasetEpisode]:
        """Yield the episodes in their stored order. Raise UsageError at the first that is corrupt or invalid."""
        episode_index = 0
        try:
            for episode in self._dataset.iterate_episodes():
                yield self._convert_episode(episode)
                episode_index += 1
        except (KeyError, OSError, UsageError, ValueError) as error:
            raise UsageError(f"dataset={self.id} has an invalid episode at index {episode_index}: {error}") from None

    def _find_observation_transforms(self, env: Env) -> list[Callable[[Any], Any]]:
        """Return the functions that convert the dataset's observations to those of `env`, in order of application.

        The dataset may have been recorded inside any of the stateless observation wrappers of `env`.
        """
        from grouplearn.envs.adapter.wrapper import EnvAdapter  # built-in environments never import it

        space, env_spaces = self._dataset.observation_space, [env.observation_space]
        if space in (env.observation_space, build_observation_space(self._spaces)):
            return []
        if isinstance(env, EnvAdapter):
            transforms: list[Callable[[Any], Any]] = [env.observation_adapter.convert_observation]
            for wrapper in env.wrapper_chain:
                env_spaces.append(wrapper.observation_space)
                if space == wrapper.observation_space:
                    return transforms[::-1]
                if isinstance(wrapper, gym.wrappers.TransformObservation):
                    transforms.append(wrapper.observation)
                elif isinstance(wrapper, gym.Wrapper) and wrapper.observation_space != wrapper.env.observation_space:
                    break
        raise UsageError(
            f"dataset={self.id} has the observation space {space}, but the environment has {env_spaces[-1]}. "
            "Set env to the environment that it was recorded in, with the same options and wrappers."
        )

    def _validate_action_space(self, env: Env) -> None:
        space, expected = self._dataset.action_space, env.action_space
        if isinstance(space, gym.spaces.Discrete):  # `env` has zero-based actions, wherever the original's start
            is_equal = isinstance(expected, gym.spaces.Discrete) and space.n == expected.n
        else:
            is_equal = space == expected
        if not is_equal:
            raise UsageError(f"dataset={self.id} has the action space {space}, but the environment has {expected}.")

    def _convert_episode(self, episode: Any) -> DatasetEpisode:
        """Return Minari's `episode` in the learners' formats. Raise ValueError if it has an invalid value."""
        spaces, infos, step_count = self._spaces, episode.infos or {}, len(episode)
        observations = episode.observations
        if self._transforms:
            observations = list(map(self._convert_observation, _split_steps(observations)))
        observations = np.asarray(observations, np.uint8 if spaces.has_images else np.float32)
        if observations.shape != (step_count + 1, *spaces.obs_shape) or len(episode.actions) != step_count:
            raise ValueError(f"it has {step_count} steps, but observations of shape {observations.shape}.")
        if not (np.isfinite(episode.rewards).all() and (spaces.has_images or np.isfinite(observations).all())):
            raise ValueError("a reward or an observation is not finite.")
        observations = list(observations)
        if spaces.masked and ACTION_MASK_KEY in infos:
            masks = (validate_mask(mask, spaces.actions) for mask in infos[ACTION_MASK_KEY])
            observations = [with_mask(obs, mask) for obs, mask in zip(observations, masks, strict=True)]
        source_agent = int(infos[SOURCE_AGENT_KEY][0]) if self.agent_names and SOURCE_AGENT_KEY in infos else None
        actions = self._convert_actions(episode.actions)
        return DatasetEpisode(
            observations, actions, episode.rewards.tolist(), episode.terminations.tolist(), source_agent
        )

    def _convert_observation(self, obs: Any) -> Any:
        """Return the dataset's `obs` as the environment would return it."""
        for transform in self._transforms:
            obs = transform(obs)
        return obs

    def _convert_actions(self, actions: Array) -> list[Any]:
        """Return `actions` as zero-based indices, or normalized to [−1, 1]. Raise ValueError if one is out of range."""
        space: Any = self._dataset.action_space
        if bounds := self._spaces.bounds:
            low, high = np.array(bounds.low), np.array(bounds.high)
            converted = (2 * actions.reshape(len(actions), -1) - low - high) / np.where(high > low, high - low, 1)
            is_valid, converted = np.abs(converted) <= 1 + ACTION_TOLERANCE, converted.clip(-1, 1)
        else:
            converted = actions.reshape(len(actions)).astype(np.int64) - space.start
            is_valid = (converted >= 0) & (converted < space.n)
        if not is_valid.all():
            raise ValueError(f"the action {actions[np.nonzero(~is_valid)[0][0]]} is outside its space, {space}.")
        return converted.tolist()


def _split_steps(values: Any) -> list[Any]:
    """Return one value per step from `values`, which is an array, or a nested dict or tuple of arrays."""
    if isinstance(values, dict):
        return [dict(zip(values, step, strict=True)) for step in _split_steps(tuple(values.values()))]
    return list(zip(*map(_split_steps, values), strict=True)) if isinstance(values, tuple) else list(values)
