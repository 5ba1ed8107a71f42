"""Initializing from a pretrained agent, freezing an agent, and exporting a network with `load_network`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from conftest import PLUGINS_DIRECTORY, compose_run_config, make_trainer, run_cli, train_short_run, update_checksums

import grouplearn
from grouplearn import UsageError
from grouplearn.config.identity import compute_condition_id
from grouplearn.report.__main__ import main as run_report
from grouplearn.store.policies import restore_policy
from grouplearn.store.stored_run import StoredRun


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """The output directory of a solo a64 with seeds 0 to 2, and its results, indexed by seed."""
    output_directory = tmp_path_factory.mktemp("teachers") / "maîtres (1)"
    return output_directory, train_short_run(output_directory, "roster=a64", "seed=0,1,2").set_index("seed")


def read_weights(run_directory, agent):
    weights = safetensors.numpy.load_file(Path(run_directory, "weights.safetensors"))
    return {key.partition("/")[2]: value for key, value in weights.items() if key.startswith(f"{agent}/")}


def test_each_seed_loads_the_frozen_teacher_with_the_same_seed(teachers, tmp_path, capsys):
    output_directory, teacher_results = teachers
    results = train_short_run(tmp_path, f"agents.a64.weights={output_directory}", "agents.a64.frozen=true", "seed=0,1")
    assert "never updated" not in capsys.readouterr().out
    for row in results.query("agent == 'a64'").itertuples():
        np.testing.assert_equal(
            read_weights(row.run_dir, "a64"), read_weights(teacher_results.run_dir[row.seed], "a64")
        )
        assert (row.score, row.updates, row.frozen) == (teacher_results.score[row.seed], 0, True)
        assert row.own_steps > 0
    assert results.query("agent == 'a16'").updates.min() > 50

    train_short_run(tmp_path, f"agents.a64.weights={output_directory}", "agents.a64.frozen=true", "seed=0,1,2")
    assert "2 finished, 1 new" in capsys.readouterr().out
    (current,) = tmp_path.glob("runs/*/current.json")
    current.unlink()  # as in a manually assembled directory
    assert sorted(set(grouplearn.load_results(tmp_path).seed)) == [0, 1, 2]
    train_short_run(tmp_path)
    run_report([str(tmp_path), "--tables-only", f"--where=agents.a64.weights={output_directory}"])
    assert pd.read_csv(tmp_path / "report/scores_cartpole_code.csv").n.tolist() == [3, 3]


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_pretrained_weights_initialize_online_and_target_networks_and_are_trained(teachers, tmp_path, backend):
    run_directory = teachers[1].run_dir[1]
    overrides = [
        "roster=a64_a64",
        f"agents.a64_2.weights={run_directory}:a64",
        f"backend={backend}",
        "learner.target_every=99",
    ]
    before, after = (
        read_weights(run_directory, "a64"),
        read_weights(train_short_run(tmp_path, *overrides, "learner.lr=1e-6").run_dir[0], "a64_2"),
    )
    for name, value in before.items():
        assert 0 < np.abs(after[name] - value).max() < 1e-3
    trainer = make_trainer(*overrides)
    trainer.group.agents[1].load_pretrained_weights([{name.partition("/")[2]: value for name, value in before.items()}])
    state = trainer.group.agents[1].learners[0].state()
    np.testing.assert_equal(state["target"], state["online"])


def test_teacher_condition_is_in_the_id_and_its_weights_are_in_the_fingerprint(teachers, tmp_path, capsys):
    def compute_id(path):
        return compute_condition_id(compose_run_config(f"agents.a64.weights={path}").condition)

    output_directory, teacher_results = teachers
    copy = Path(shutil.copytree(output_directory, tmp_path / "copy"))
    (condition_directory,) = copy.glob("runs/cartpole*")
    assert (
        compute_id(output_directory) == compute_id(copy) == compute_id(condition_directory) == compute_id(f"{copy}:a64")
    )
    train_short_run(tmp_path / "other", "roster=a64", "learner.lr=0.01")
    assert len({compute_id(path) for path in (output_directory, tmp_path / "other", *teacher_results.run_dir)}) == 5

    first = train_short_run(tmp_path / "students", f"agents.a64.weights={copy}", "seed=0,1")
    (retrained,) = condition_directory.glob("seed1-*")
    shutil.copy(Path(teacher_results.run_dir[2], "weights.safetensors"), retrained)
    update_checksums(retrained)
    capsys.readouterr()
    second = train_short_run(tmp_path / "students", f"agents.a64.weights={copy}", "seed=0,1")
    assert "1 finished, 1 stale" in capsys.readouterr().out
    assert (first.fingerprint == second.fingerprint).tolist() == [True, True, False, False]
    with pytest.warns(UserWarning, match="Excluded finished runs"):
        assert grouplearn.load_results(tmp_path / "students").run_id.tolist() == second.run_id.tolist()


@pytest.mark.parametrize(
    ("overrides", "message"),
    {
        "agents.a16.weights={}": "a16 is 4 → 16 → 16 → 2, and a64 in .* is 4 → 64 → 64 → 2",
        "agents.a64.weights={} learner.dueling=true": "a64 is 4 → 64 → 64 → 2, dueling, and",
        "agents.a64.weights={} network.activation=prelu": "with PReLU",
        "agents.a64.weights={} env=lunar_lander": "a64 is 8 → 64 → 64 → 4",
        "agents.team.weights={} sharing=class_specific": "for each of 2 voters",
        "agents.a64.weights={} agents.a64.frozen=true epsilon=per_update": "would never decay",
        "agents.a64.weights={} seed=3": "no finished run of seed 3",
        "agents.a64.weights={}:a65": "Did you mean 'a64'",
        "agents.a64.weights={}/nowhere": "no such directory",
        f"agents.a64.weights={PLUGINS_DIRECTORY}": "holds no finished run",
    }.items(),
)
def test_unusable_weights_are_rejected_before_training(teachers, tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        train_short_run(tmp_path / "out", *(override.format(teachers[0]) for override in overrides.split()))
    assert not (tmp_path / "out").exists()


def test_path_with_several_conditions_or_agents_is_rejected_as_ambiguous(tmp_path):
    run_directory = train_short_run(tmp_path, "roster=a16_a8,a8").run_dir[0]
    with pytest.raises(UsageError, match="several conditions"):
        compose_run_config(f"agents.a16.weights={tmp_path}")
    with pytest.raises(UsageError, match="has the agents a16, a8"):
        compose_run_config(f"agents.a64.weights={run_directory}")
    assert compose_run_config(f"agents.a16.weights={run_directory}").saved_weights["a16"].agent == "a16"


def test_different_teachers_of_one_condition_are_distinguished(teachers, tmp_path, capsys):
    other = train_short_run(tmp_path, "roster=a64", "backend=torch", "device=cpu").run_dir[0]
    with pytest.raises(UsageError, match="different weights"):
        grouplearn.plan([f"agents.a64.weights='{teachers[1].run_dir[0]}','{other}'"])
    train_short_run(tmp_path / "out", f"agents.a64.weights={teachers[0]}", "seed=1")
    train_short_run(tmp_path / "out", f"agents.a64.weights={tmp_path / 'runs'}/{Path(other).parent.name}", "seed=0")
    run_report([str(tmp_path / "out"), "--tables-only"])
    assert "not all trained by the same code: a64" in capsys.readouterr().out


def test_launcher_jobs_load_their_teachers(teachers, tmp_path):
    output_directory, teacher_results = teachers
    overrides = [
        f"agents.a64.weights={output_directory}",
        "agents.a64.frozen=true",
        "seed=1,2",
        "train.episodes=2",
        "eval.episodes=2",
    ]
    run_cli(*overrides, "hydra/launcher=joblib", f"output_dir={tmp_path}")
    assert (
        grouplearn.load_results(tmp_path).query("agent == 'a64'").score.tolist() == teacher_results.score[1:].tolist()
    )


IMAGE_OVERRIDES = "env=gym env.id=toy_plugins:BrightSide-v0 replay.warmup=64 roster.channels=[[3,5]] roster=a8"


@pytest.mark.parametrize(
    "overrides",
    [
        "roster=a8",
        "roster=a8 learner.dueling=true network.activation=prelu learner.lr=0.01",
        "env=maze sharing=class_specific learner.dueling=true train.episodes=1",
        IMAGE_OVERRIDES,
        f"{IMAGE_OVERRIDES} sharing=class_specific roster.depth=1",
    ],
)
def test_load_network_returns_standard_torch_modules_with_the_agent_q_values(tmp_path, overrides):
    run = StoredRun.open(
        train_short_run(tmp_path, *overrides.split(), "device=cpu", config_dir=PLUGINS_DIRECTORY).run_dir[0]
    )
    rng_state = torch.get_rng_state()
    network, policy = grouplearn.load_network(run.path), restore_policy(run, run.condition.agent_names[0])
    assert torch.equal(rng_state, torch.get_rng_state())
    assert all(type(module).__module__.startswith("torch.nn.") for module in network.modules())
    obs = np.random.default_rng(0).integers(256, size=(5, *run.spaces.obs_shape), dtype=np.uint8)
    inputs = torch.tensor(obs / 255, dtype=torch.float32)
    values = torch.export.export(network, (inputs,)).module()(inputs).detach()
    policy_inputs = obs if run.spaces.has_images else inputs.numpy()
    expected = [
        [policy.compute_q_value(observation, action) for action in range(run.spaces.actions)]
        for observation in policy_inputs
    ]
    np.testing.assert_allclose(values[..., 1] if run.condition.is_voting else values, expected, atol=1e-5)


def test_plugin_network_requires_trust_code_and_loads_as_pretrained_weights(tmp_path):
    overrides = ["roster=a16_a8", "agents.a16.network=dropout", "device=cpu"]
    run_directory = train_short_run(tmp_path / "first", *overrides, config_dir=PLUGINS_DIRECTORY).run_dir[0]
    with pytest.raises(UsageError, match="trust_code"):
        grouplearn.load_network(run_directory, "a16")
    assert grouplearn.load_network(run_directory, "a8")(torch.zeros(3, 4)).shape == (3, 2)
    network = grouplearn.load_network(run_directory, "a16", trust_code=True, config_dir=PLUGINS_DIRECTORY)
    assert torch.equal(network(torch.ones(1, 4)), network(torch.ones(1, 4)))  # dropout is off
    frozen_results = train_short_run(
        tmp_path / "second",
        *overrides,
        f"agents.a16.weights={run_directory}",
        "agents.a16.frozen=true",
        config_dir=PLUGINS_DIRECTORY,
    )
    np.testing.assert_equal(read_weights(frozen_results.run_dir[0], "a16"), read_weights(run_directory, "a16"))
    with pytest.raises(UsageError, match=r"rate=0\.5"):
        train_short_run(
            tmp_path,
            *overrides,
            f"agents.a16.weights={run_directory}",
            "agents.a16.network.rate=0.5",
            config_dir=PLUGINS_DIRECTORY,
        )


@pytest.mark.parametrize(("low", "dtype"), [(1e9, "float64"), (-0.3, "float64"), (0.5, "float16"), (-3, "float32")])
def test_load_network_returns_the_policy_actions_in_the_action_space_dtype(tmp_path, low, dtype):
    output_directory = shutil.copytree(Path(__file__).parents[1] / "data/format3_sac", tmp_path / "outputs")
    (run_file,) = output_directory.glob("runs/*/*/run.json")
    metadata = json.loads(run_file.read_text())
    metadata["spaces"]["bounds"] |= {"low": [low], "high": [low + 1], "dtype": dtype}
    run_file.write_text(json.dumps(metadata))
    update_checksums(run_file.parent)
    observations = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    expected = np.stack(list(map(grouplearn.load_policy(run_file.parent, "a8"), observations)))
    actions = grouplearn.load_network(run_file.parent, "a8")(torch.from_numpy(observations)).detach().numpy()
    assert actions.dtype == expected.dtype == dtype
    np.testing.assert_allclose(actions, expected, rtol=0, atol=1e-3 if dtype == "float16" else 1e-6)
