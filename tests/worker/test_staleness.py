"""An edit to anything that a run used makes it stale, and an edit to anything else does not."""

import os
import re
import sys
from pathlib import Path

import pytest
from conftest import compose_run_config, train_short_run

import grouplearn
from grouplearn.config.identity import compute_condition_id
from grouplearn.plugins import distributions, source_hashing
from grouplearn.sweep.resources import ResourceEstimator
from grouplearn.worker import fingerprint

CONSTANT_SCHEDULE = "def epsilon(progress, **unused):\n    return 0.1\n"
SCHEDULE_TEMPLATE = "def epsilon(progress, **unused):\n    return float({})\n"
# Each case has its files, the name of the file that contains the value 0.1, and any extra overrides.
PLUGIN_CASES = {
    "partial": (
        {
            "mine.py": "import functools, other\nepsilon = functools.partial(other.constant, value=0.1)",
            "other.py": "def constant(progress, value, **unused):\n    return value",
        },
        "mine.py",
    ),
    "closure": (
        {
            "mine.py": "from other import constant\nepsilon = constant(0.1)",
            "other.py": "def constant(value):\n    return lambda progress, **unused: value",
        },
        "mine.py",
    ),
    "alias": ({"mine.py": "from other import epsilon", "other.py": CONSTANT_SCHEDULE}, "other.py"),
    "package": (
        {"mine/__init__.py": "from .deep.rule import *", "mine/deep/rule.py": CONSTANT_SCHEDULE},
        "mine/deep/rule.py",
    ),
    "imported by name": (
        {
            "mine.py": "import importlib\nepsilon = importlib.import_module('oth' + 'er').epsilon",
            "other.py": CONSTANT_SCHEDULE,
        },
        "other.py",
    ),
    "data read on import": (
        {
            "mine.py": "from pathlib import Path\nTEXT = Path(__file__).with_name('é.txt').read_text()\n"
            + SCHEDULE_TEMPLATE.format("TEXT"),
            "é.txt": "0.1",
        },
        "é.txt",
    ),
    "data read late": (
        {
            "mine.py": "import numpy\n"
            + SCHEDULE_TEMPLATE.format("numpy.loadtxt('data.txt') if progress.episode > 5 else 0.5"),
            "data.txt": "0.1",
        },
        "data.txt",
    ),
    # These simulate files that a compiled library opens, which Python's audit hook does not see.
    "file in an option": (
        {"mine.py": SCHEDULE_TEMPLATE.format(0.5), "data.txt": "0.1"},
        "data.txt",
        "epsilon.files=[data.txt]",
    ),
    "directory in an option": (
        {"mine.py": SCHEDULE_TEMPLATE.format(0.5), "maps/a.txt": "0.1"},
        "maps/a.txt",
        "epsilon.at=maps/",
    ),
}


@pytest.fixture
def train_with_files(tmp_path, monkeypatch, capsys):
    """A function that writes `files`, trains as a new process would, and returns the plan's run counts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(fingerprint.FingerprintedCode, "list_edits_since_import", lambda code: [])

    def clear_import_caches():
        fingerprint._read_source_cached.cache_clear()
        sys.path_importer_cache.pop(str(tmp_path), None)
        for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "other")]:
            del sys.modules[name]

    def run_command(files, *overrides):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text, encoding="utf-8")
        clear_import_caches()
        train_short_run("out", "roster=a8", *overrides, config_dir=tmp_path)
        return re.search(r"condition: (.*?)\.", capsys.readouterr().out)[1]

    yield run_command
    clear_import_caches()


@pytest.mark.parametrize("case", PLUGIN_CASES)
def test_editing_a_plugin_dependency_makes_runs_stale(train_with_files, case):
    files, edited_file, *extra_overrides = PLUGIN_CASES[case]
    overrides = ["epsilon._target_=mine.epsilon", *extra_overrides]
    assert train_with_files(files, *overrides, "seed=0,1") == "2 new"
    assert train_with_files(files | {"unused.txt": "1", "mine.txt": "2"}, *overrides) == "1 finished"
    assert train_with_files({edited_file: files[edited_file].replace("0.1", "0.2")}, *overrides) == "1 stale"
    assert train_with_files({}, *overrides) == "1 finished"
    with pytest.warns(UserWarning, match=r"Excluded finished runs \(2\)"):
        assert grouplearn.load_results("out").seed.tolist() == [0]
    assert train_with_files(files, *overrides, "seed=0,1") == "2 finished"


def test_file_written_by_a_plugin_is_not_an_input(train_with_files):
    logging_schedule = "def epsilon(progress, log, **unused):\n    open(log, 'a').write('.')\n    return 0.1"
    overrides = ["epsilon._target_=mine.epsilon", "epsilon.log=log.txt"]
    assert train_with_files({"mine.py": logging_schedule, "log.txt": ""}, *overrides, "seed=0,1") == "2 new"
    assert train_with_files({}, *overrides, "seed=0,1") == "2 finished"


def test_editing_a_data_file_in_env_kwargs_makes_runs_stale(train_with_files):
    env_source = (
        "import gymnasium as gym, pathlib\nfrom gymnasium.envs.toy_text import FrozenLakeEnv\n"
        "gym.registry.pop('Lake-v0', None)\n"
        "gym.register('Lake-v0', lambda file: FrozenLakeEnv(desc=pathlib.Path(file).read_text().split()))"
    )
    overrides = ["env=gym", "env.id=mine:Lake-v0", "env.kwargs.file=lake.txt", "env.max_steps=5"]
    assert train_with_files({"mine.py": env_source, "lake.txt": "SF HG"}, *overrides) == "1 new"
    assert train_with_files({}, *overrides) == "1 finished"
    assert train_with_files({"lake.txt": "SH FG"}, *overrides) == "1 stale"


def test_in_process_run_rejects_data_edited_after_import(tmp_path):
    (tmp_path / "value.txt").write_text("0.1")
    (tmp_path / "reads_once.py").write_text(
        f"TEXT = open({str(tmp_path / 'value.txt')!r}).read()\n" + SCHEDULE_TEMPLATE.format("TEXT")
    )
    os.utime(tmp_path / "reads_once.py", (0, 0))
    train_short_run(tmp_path, "epsilon._target_=reads_once.epsilon", config_dir=tmp_path)
    (tmp_path / "value.txt").write_text("0.25")
    with pytest.raises(grouplearn.UsageError, match=r"value\.txt changed after Python imported it"):
        train_short_run(tmp_path, "epsilon._target_=reads_once.epsilon", config_dir=tmp_path)


@pytest.mark.parametrize(
    ("overrides", "library", "is_dependency"),
    [
        ("env=gym env.id=LunarLander-v3", "box2d", True),
        ("env=gym env.id=CartPole-v1", "box2d", False),
        ("epsilon._target_=uses_scipy.epsilon", "scipy", True),
        ("epsilon._target_=uses_scipy.epsilon", "pandas", False),
    ],
)
def test_library_version_changes_the_fingerprint_only_if_it_is_a_dependency(
    tmp_path, monkeypatch, overrides, library, is_dependency
):
    (tmp_path / "uses_scipy.py").write_text("def epsilon(progress, **unused):\n    from scipy import special")
    config, get_build_id = compose_run_config(*overrides.split(), config_dir=tmp_path), distributions.get_build_id
    before = ResourceEstimator().estimate_resources(config).code.fingerprint
    monkeypatch.setattr(
        distributions, "get_build_id", lambda name: "99" if name.startswith(library) else get_build_id(name)
    )
    assert (ResourceEstimator().estimate_resources(config).code.fingerprint != before) == is_dependency


def test_source_digest_ignores_comments_docstrings_and_type_checking_imports(tmp_path):
    def parse_source(text):
        (tmp_path / "a.py").write_text(text, encoding="utf-8")
        return source_hashing.read_source("a", tmp_path / "a.py")

    baseline = parse_source('def f(x):\n    return f"#{x}"')
    assert parse_source('"""Doc\né."""\n\ndef f(x):  # why\n    """Doc."""\n\n    return f"#{x}"\n') == baseline
    assert parse_source('def f(x):\n    return f"#{x}!"') != baseline
    assert parse_source("if TYPE_CHECKING:\n    import b\ntry:\n    import c\nfinally:\n    import d").imports == [
        ("c", False),
        ("d", False),
    ]


def test_mario_emulators_share_a_condition_id_and_a_fingerprint():
    builtin, nes_py = (
        compose_run_config("env=mario", "device=cpu", f"env.emulator={name}") for name in ("builtin", "nes_py")
    )
    assert compute_condition_id(builtin.condition) == compute_condition_id(nes_py.condition)
    assert ResourceEstimator().estimate_resources(builtin).code == ResourceEstimator().estimate_resources(nes_py).code
