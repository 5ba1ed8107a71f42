"""Tests of the Minari export, and of offline training from a Minari dataset."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from conftest import PLUGINS_DIRECTORY, make_trainer, read_run_contents, run_cli_in_process, train_short_run
from minari.data_collector import EpisodeBuffer

import grouplearn
from grouplearn import UsageError
from grouplearn.cli.export import main as export_main
from grouplearn.config.identity import compute_condition_id
from grouplearn.replay.decoding import decode_rows
from grouplearn.store.minari_export import _find_complete_episodes
from grouplearn.training import offline

pytestmark = pytest.mark.filterwarnings("ignore:(`\\w+` is set to|env_spec is) None")
DATASET_ID = "test/data-v0"
CARTPOLE = "env=gym env.id=CartPole-v1 env.max_steps=30"
AIM = "env=gym env.id=continuous_envs:Aim-v0 learner.batch_size=32 device=cpu"
IMAGES = "env=gym env.id=toy_plugins:BrightSide-v0 learner.batch_size=8 device=cpu"
MASKS = "env=gym env.id=edge_cases:EdgeCaseMaskedActions-v0"


@pytest.fixture(autouse=True)
def dataset_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    monkeypatch.syspath_prepend(PLUGINS_DIRECTORY)


def train_run(output_directory, overrides):
    return train_short_run(output_directory, *overrides.split(), config_dir=PLUGINS_DIRECTORY)


def export_run(run_directory, dataset_id=DATASET_ID, expect=0):
    return run_cli_in_process(run_directory, "--minari", dataset_id, main=export_main, expect=expect)


def train_and_export(tmp_path, overrides):
    run_directory = train_run(tmp_path / "online", f"roster=a16_a8 keep_state=true {overrides}").run_dir[0]
    export_run(run_directory)
    return run_directory


def collect_dataset(env, episode_count, seed=0):
    """Record random episodes of `env` with Minari's own collector."""
    env.action_space.seed(seed)
    env.unwrapped.spec = None  # Minari cannot serialize the spec of an environment that is registered as a class
    collector = minari.DataCollector(env, jpeg_encoding=False)
    for episode in range(episode_count):
        collector.reset(seed=seed + episode)
        while not any(collector.step(env.action_space.sample())[2:4]):
            pass
    return collector.create_dataset(DATASET_ID)


@pytest.mark.parametrize(
    "overrides",
    [f"{CARTPOLE} sharing=selective", f"{CARTPOLE} learner.n_step=3", AIM, f"{IMAGES} sharing=private", MASKS],
)
def test_offline_buffer_equals_exported_buffer(tmp_path, overrides):
    online = grouplearn.load_replay(train_and_export(tmp_path, overrides))
    overrides = overrides.replace("selective", "shared")
    offline_overrides = f"{overrides} dataset={DATASET_ID} roster=a16_a8 keep_state=true train.episodes=1"
    restored = grouplearn.load_replay(
        train_run(tmp_path / "offline", f"{offline_overrides} learner.update_every=500").run_dir[0]
    )
    assert restored.keys() == online.keys()
    online_rows, restored_rows = (
        np.unique(1000 * replay["episode"] + replay["step"], return_index=True)[1] for replay in (online, restored)
    )
    for name in online.keys() - {"buffer"}:
        np.testing.assert_allclose(restored[name][restored_rows], online[name][online_rows], atol=1e-6, err_msg=name)


def test_exported_episodes_replay_in_gymnasium(tmp_path):
    train_and_export(tmp_path, "env=gym env.id=Pendulum-v1 env.max_steps=10 learner.n_step=2 device=cpu")
    dataset, env = minari.load_dataset(DATASET_ID), gym.make("Pendulum-v1").unwrapped
    assert (dataset.total_episodes, dataset.total_steps, dataset.action_space) == (8, 80, env.action_space)
    for episode in dataset:
        assert episode.truncations.tolist() == [False] * 9 + [True] and not episode.terminations.any()
        cosine, sine, velocity = episode.observations[0]
        env.state = np.array([np.arctan2(sine, cosine), velocity], np.float64)
        observations, rewards, *_ = zip(*map(env.step, episode.actions), strict=True)
        np.testing.assert_allclose(episode.observations[1:], observations, atol=1e-4)
        np.testing.assert_allclose(episode.rewards, rewards, atol=1e-4)


def test_export_omits_partial_episodes_and_rejects_invalid_requests(tmp_path):
    overrides = f"{IMAGES} roster=a8 keep_state=true replay.warmup=8"
    run_directory = train_run(tmp_path / "first", f"{overrides} replay.capacity=25").run_dir[0]
    assert "Omitted 5 steps" in export_run(run_directory)
    assert "already exists" in export_run(run_directory, expect=2)
    assert minari.load_dataset(DATASET_ID).total_steps == 20
    assert "not a Minari dataset id" in export_run(run_directory, "no_version", expect=2)
    run_directory = train_run(tmp_path / "second", f"{overrides} replay.capacity=9").run_dir[0]
    assert "no complete episode" in export_run(run_directory, "other-v0", expect=2)
    assert list(minari.list_local_datasets()) == [DATASET_ID]


def test_terminal_step_within_an_episode_splits_it_for_export():
    replay = {"episode": np.full(5, 1), "step": np.arange(5)}
    replay |= {"terminated": replay["step"] == 1, "truncated": replay["step"] == 4}
    assert [rows.tolist() for rows in _find_complete_episodes(replay)[0]] == [[0, 1], [2, 3, 4]]


def test_dqn_learns_frozen_lake_from_collected_episodes(tmp_path):
    dataset = collect_dataset(gym.make("FrozenLake-v1", desc=["SFF", "FHF", "HFG"], is_slippery=False), 60)
    assert 0 < np.mean([episode.rewards.sum() for episode in dataset]) < 0.3
    env = "env=gym env.id=FrozenLake-v1 env.kwargs.desc=[SFF,FHF,HFG] env.kwargs.is_slippery=false"
    learner = "learner.gamma=0.9 learner.target=steps learner.target_every=100 learner.update_every=1"
    results = train_run(tmp_path, f"{env} {learner} dataset={DATASET_ID} roster=a64_a16 train.episodes=3")
    assert results.score.tolist() == [1, 1] and results.greedy_length.tolist() == [4, 4]
    assert grouplearn.load_episodes(tmp_path).reward.isna().tolist() == [True] * 3


def test_sac_learns_from_collected_episodes(tmp_path):
    env = gym.make("continuous_envs:Aim-v0")
    dataset = collect_dataset(gym.wrappers.TransformAction(env, np.copy, env.action_space), 40)  # it modifies actions
    assert np.mean([episode.rewards.sum() for episode in dataset]) < -5
    results = train_run(tmp_path, f"{AIM} dataset={DATASET_ID} roster=a16 train.episodes=3 learner.lr=0.003")
    assert results.score[0] > -1


@pytest.mark.parametrize(
    "env_overrides",
    [
        "env.id=MountainCar-v0 env.rescale=true",
        *(f"env.id=toy_plugins:Spaces-v0 env.kwargs.space={space}" for space in ("tuple", "dict", "rgb")),
    ],
)
def test_collected_observations_are_converted_as_the_environments_are(env_overrides):
    overrides = ["env=gym", "env.max_steps=3", *env_overrides.split(), "roster=a8", "device=cpu"]
    env = grouplearn.make_env(overrides[:-2])
    (episode,) = collect_dataset(gym.wrappers.TimeLimit(env.unwrapped, 3), 1)
    trainer = make_trainer(*overrides, f"dataset={DATASET_ID}", "learner.n_step=1")
    trainer.group.begin_episode(trainer.progress)
    (agent,) = trainer.group.agents
    (buffer,), frames = agent.samplers[0].buffers, trainer.group.replay_groups[0].frames
    replay = decode_rows(buffer.table, buffer.layout, frames and frames.state()["chunks"][0])
    assert replay["action"].tolist() == (episode.actions - env.unwrapped.action_space.start).tolist()
    np.testing.assert_equal(replay["obs"][0], env.reset(seed=0)[0])
    np.testing.assert_equal(replay["next_obs"][:], [env.step(action)[0] for action in replay["action"].tolist()])


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        (CARTPOLE, "roster=a16_a8 sharing=mixed replay.prioritized=true learner.n_step=2"),
        (CARTPOLE, "roster=a8 sharing=class_specific"),
        (CARTPOLE, "roster=a8_a8 algorithm._target_=algorithms.NoisyTargets sharing=delayed"),
        (AIM, "roster=a8_a8 sharing=private"),
        (IMAGES, "roster=a8"),
    ],
)
def test_extended_offline_run_equals_one_from_scratch(tmp_path, monkeypatch, capsys, env, overrides):
    monkeypatch.setattr(offline, "EPOCH_STEPS", 10)
    train_and_export(tmp_path, env)
    overrides = f"{env} {overrides} dataset={DATASET_ID} train.episodes=null keep_state=true"
    train_run(tmp_path / "extended", f"{overrides} train.max_steps=35")
    extended, from_scratch = (
        train_run(tmp_path / name, f"{overrides} train.max_steps=64") for name in ("extended", "from_scratch")
    )
    assert "1 extended" in capsys.readouterr().out
    assert read_run_contents(extended.run_dir[0]) == read_run_contents(from_scratch.run_dir[0])
    assert (extended.updates > 0).all() and extended.episodes[0] == 7


def test_condition_names_differ_only_in_the_dataset(tmp_path, capsys):
    collect_dataset(gym.make("CartPole-v1"), 1)
    overrides = f"{CARTPOLE} roster=a8_a8 train.max_steps=5 dataset={DATASET_ID},null"
    train_run(tmp_path, overrides)
    output = capsys.readouterr().out
    assert f"\na8_a8, dataset={DATASET_ID}  " in output and "\na8_a8, dataset=null  " in output


def test_changed_dataset_makes_runs_stale(tmp_path, capsys):
    overrides = f"{CARTPOLE} dataset={DATASET_ID} roster=a8 train.max_steps=5"
    collect_dataset(gym.make("CartPole-v1"), 1)
    first_directory = train_run(tmp_path, overrides).run_dir[0]
    assert train_run(tmp_path, overrides).run_dir[0] == first_directory
    minari.delete_dataset(DATASET_ID)
    collect_dataset(gym.make("CartPole-v1"), 1, seed=1)
    assert train_run(tmp_path, overrides).run_dir[0] != first_directory
    assert f"dataset={DATASET_ID} has changed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{CARTPOLE} dataset=missing-v0", "dataset=missing-v0 does not exist"),
        (f"{CARTPOLE} dataset=../data", "'../data' is not a Minari dataset id"),
        ("env=gym env.id=Acrobot-v1", f"dataset={DATASET_ID} has the observation space"),
        ("env=gym env.id=MountainCarContinuous-v0", f"dataset={DATASET_ID} has the action space Discrete"),
        (f"{CARTPOLE} sharing=selective roster=a8_a8", "stored before any update"),
    ],
)
def test_unusable_dataset_is_rejected_before_training(tmp_path, overrides, message):
    collect_dataset(gym.make("MountainCar-v0", max_episode_steps=2), 1)
    with pytest.raises(UsageError, match=message):
        train_run(tmp_path / "output", f"dataset={DATASET_ID} {overrides}")
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize(
    ("action", "reward", "sharing", "message"),
    [(2, 0.0, "shared", "action 2 is outside"), (0, np.nan, "shared", "not finite"), (0, 0.0, "private", "a16 empty")],
)
def test_invalid_content_fails_before_any_update(action, reward, sharing, message):
    episode = EpisodeBuffer(0, None, None, np.zeros((2, 4), np.float32), [action], [reward], [True], [False])
    minari.create_dataset_from_buffers(DATASET_ID, [episode], "CartPole-v1")
    trainer = make_trainer(*CARTPOLE.split(), f"dataset={DATASET_ID}", f"sharing={sharing}", "roster=a64_a16")
    with pytest.raises(UsageError, match=f"dataset={DATASET_ID} .*{message}"):
        trainer.run_training_episode()


def test_online_settings_do_not_change_an_offline_condition(caplog):
    online_overrides = ["epsilon=half", "selector=performance", "replay.capacity=5"]
    first, second = (grouplearn.plan([f"dataset={DATASET_ID}", *extra])[0] for extra in ([], online_overrides))
    assert compute_condition_id(first.condition) == compute_condition_id(second.condition)
    assert f"replay.capacity changes nothing under dataset={DATASET_ID}" in caplog.text
