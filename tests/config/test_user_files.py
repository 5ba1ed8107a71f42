"""Each setting in a user's config files either applies or is rejected."""

import pytest
from conftest import compose_run_config, run_cli_in_process

import grouplearn
from grouplearn import UsageError

GLOBAL = "# @package _global_\n"
SETTING = "learner:\n  lr: 0.25\n"


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


@pytest.mark.parametrize(
    "text",
    [
        f"# A comment\n{GLOBAL}{SETTING}",
        f"---\n{GLOBAL}{SETTING}",
        f"%YAML 1.1\n--- {GLOBAL}{SETTING}",
        f"# @author A. N. Other\n#@package\t_global_  # at the root\n{SETTING}",
        f"{SETTING}{GLOBAL}",
        f'{GLOBAL}learner: {{lr: "0.25", batch_size: "32", double: "false"}}\nseed: "0"\nroster: {{widths: ["8"]}}',
        f"{GLOBAL}setup: {{rate: 0.25}}\nlearner:\n  lr: ${{setup.rate}}",
    ],
)
def test_experiment_file_applies(tmp_path, text):
    write_files(tmp_path, {"experiment/user.yaml": text})
    assert compose_run_config("+experiment=user", config_dir=tmp_path).condition.learner.lr == 0.25


def test_setup_file_with_a_comment_above_its_package_applies(tmp_path):
    write_files(tmp_path, {"setup/user.yaml": f"# A comment\n{GLOBAL}defaults: [cartpole_code, _self_]\n{SETTING}"})
    assert compose_run_config("setup=user", config_dir=tmp_path).condition.learner.lr == 0.25


@pytest.mark.parametrize(
    ("name", "content", "argument", "message"),
    [
        ("experiment/user.yaml", SETTING, "+experiment=user", "needs the line `# @package _global_`"),
        ("experiment/user.yaml", f"# package _global_\n{SETTING}", "+experiment=user", "needs the line"),
        ("experiment/user.yaml", f"{GLOBAL}# @package learner\n", "+experiment=user", "one package"),
        ("experiment/user.yaml", f"{GLOBAL}setup: {{windw: 3}}", "+experiment=user", "Did you mean 'setup.window'"),
        ("experiment/user.yaml", f"{GLOBAL}protocol: text", "+experiment=user", "override /protocol: text"),
        ("experiment/user.yaml", f"{GLOBAL}setup: cartpole_text", "+experiment=user", "override /setup"),
        ("experiment/user.yaml", f"{GLOBAL}learner.lr: 0.1", "+experiment=user", "Nest it"),
        ("experiment/user.yaml", f"{GLOBAL}config_dir: lab", "+experiment=user", "--config-dir"),
        ("experiment/user.yaml", f"{GLOBAL}hydra: {{run: {{dir: x}}}}", "+experiment=user", "output_dir"),
        ("experiment/user.yaml", f"{GLOBAL}hydra: {{sweep: {{dir: x}}}}", "+experiment=user", "without a launcher"),
        ("experiment/user.yaml", f"{GLOBAL}hydra: {{sweeper: {{n_trials: 3}}}}", "+experiment=user", "a sweeper"),
        ("experiment/user.yaml", "- roster: a8", "+experiment=user", "belongs in sweeps/"),
        ("experiment/controls.yaml", GLOBAL, "+experiment=controls", "Rename it"),
        ("setup/user.yaml", SETTING, "setup=user", "needs the line"),
        ("setup/user.yaml", f"{GLOBAL}defaults: [_self_, cartpole_code]\n{SETTING}", "setup=user", "merged later"),
        ("roster/user.yaml", f"{GLOBAL}roster: {{widths: [8]}}\n{SETTING}", "roster=user", "merged later"),
        ("task/Acrobot.yml", GLOBAL, "seed=0", "end in .yaml"),
        ("selector/user.yml", "kind: random", "selector=user", "'.yaml' extension"),
        ("config.yaml", SETTING, "seed=0", "--config-name"),
        ("user.yaml", SETTING, "--config-name=user", "defaults: [config, _self_]"),
        ("sweeps/user.yaml", "- roster: a8".encode("utf-16"), "+experiment=user", "user.yaml is UTF-16 text"),
        ("sweeps/user.yaml", "- roster: a8".encode("utf-16-le"), "+experiment=user", "user.yaml is UTF-16 text"),
        ("sweeps/user.yaml", "- roster: a8\n# é".encode("latin-1"), "+experiment=user", "not UTF-8 text (see line 2)"),
    ],
)
def test_setting_that_would_be_ignored_is_rejected(tmp_path, name, content, argument, message):
    write_files(tmp_path, {name: content})
    assert message in run_cli_in_process(argument, "dry_run=true", "-cd", tmp_path, expect=2)


@pytest.mark.parametrize(
    "arguments",
    [
        ["hydra/launcher=joblib"],
        ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "trial.seeds=1", "learner.gamma=interval(0.5,0.9)"],
    ],
)
def test_primary_config_in_the_config_directory_works_through_hydra(tmp_path, arguments):
    primary_config = f"defaults: [config, override roster: a16, _self_]\n{SETTING}train: {{episodes: 2}}\nworkers: 0"
    write_files(tmp_path, {"user.yaml": primary_config})
    run_cli_in_process("-cd", tmp_path, "-cn", "user", f"output_dir={tmp_path / 'out'}", *arguments)
    (run_file,) = tmp_path.glob("out/runs/*/*/run.json")
    assert '"lr": 0.25' in run_file.read_text()


@pytest.mark.parametrize("override", ["env.world=2", "wandb=true", "learner.layers=2", "logger=csv", "eval.render=1"])
def test_distant_key_gets_no_suggestion(override):
    with pytest.raises(UsageError, match="Unknown key") as error:
        grouplearn.plan(["env=cartpole", override])
    assert "Did you mean" not in str(error.value)
