"""Runs the manual's commands and programs with a small budget, and checks its links and its API reference."""

import inspect
import pkgutil
import re
import shlex

import pytest
from conftest import REPOSITORY_ROOT, combine_overrides, run_cli, run_cli_in_process, train_short_run

import grouplearn
from grouplearn.cli.export import main as export_main
from grouplearn.cli.play import main as play_main
from grouplearn.cli.status import main as status_main
from grouplearn.plugins.registry import BUILT_IN_COMPONENTS, resolve_component
from grouplearn.report.__main__ import main as report_main

README_PATH = REPOSITORY_ROOT / "README.md"
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [README_PATH, *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
}
API_REFERENCE = PAGES[REPOSITORY_ROOT / "docs/reference/api.md"]
SMALL_RUN_OVERRIDES = ["train.max_steps=40", "eval.episodes=1", "replay.warmup=38", "seed=0", "workers=0", "device=cpu"]


def find_code_blocks(language_pattern):
    """Return the content of every fenced block whose language matches `language_pattern`."""
    return [block for text in PAGES.values() for block in re.findall(rf"```{language_pattern}\n(.*?)```", text, re.S)]


def find_commands():
    """Return each distinct `python -m grouplearn...` command of the manual, without `python -m`."""
    lines = [line for block in find_code_blocks("sh") for line in block.replace("\\\n", " ").splitlines()]
    token_lists = [shlex.split(line, comments=True) for line in lines]
    commands = [tokens[2:] for tokens in token_lists if tokens[:2] == ["python", "-m"] and "grouplearn" in tokens[2]]
    return list(dict.fromkeys(map(shlex.join, commands)))


def find_links(page):
    """Return the target file and the anchor (empty if there is none) of each relative link in `page`."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page])
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", PAGES[page], flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_api_entries():
    """Return the API reference's entries as {dotted path: (signature, the members in its table)}."""
    entries = {}
    for path, signature, body in re.findall(r"^### `([\w.]+)(.*?)`\n(.*?)(?=^#|\Z)", API_REFERENCE, re.M | re.S):
        first_cells = re.findall(r"^\| (.*?) \|", body.partition("| Member |")[2], re.M)
        entries[path] = signature, re.findall(r"`(\w+)(.*?)`", " ".join(first_cells))
    return entries


def format_signature(function):
    """Return the parameters of `function` as the API reference writes them: without annotations or `self`."""
    parameters = inspect.signature(function).parameters
    unannotated = [value.replace(annotation=value.empty) for name, value in parameters.items() if name != "self"]
    return str(inspect.Signature(unannotated))


# A block that begins with a path is a file that the tutorial tells the reader to create.
TUTORIAL_FILES = {
    block.split()[1]: block for block in find_code_blocks("(?:python|yaml)") if block.startswith("# my_study/")
}
PROGRAMS = [block for block in find_code_blocks("python") if block not in TUTORIAL_FILES.values()]
API_ENTRIES = find_api_entries()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A current directory that contains the examples and the tutorial's files."""
    (tmp_path / "examples").symlink_to(REPOSITORY_ROOT / "examples")
    for name, text in TUTORIAL_FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path


@pytest.mark.parametrize("command", find_commands())
def test_documented_command_runs(command, working_directory, capsys):
    module, *arguments = shlex.split(command)
    if module == "grouplearn.report":
        train_short_run(arguments[0], "roster=a16,a64_a16")
        report_main([*arguments, "--tables-only"])
        assert "Report: " in capsys.readouterr().out
    elif module == "grouplearn.status":
        train_short_run(arguments[0], "roster=a16,a64_a16")
        assert "a16" in run_cli_in_process(*arguments, main=status_main)
    elif module == "grouplearn.export":
        run_directory = train_short_run("outputs", "keep_state=true").run_dir[0]
        assert "Dataset: " in run_cli_in_process(run_directory, *arguments[1:], main=export_main)
    elif module == "grouplearn.play":
        play_main([train_short_run("outputs").run_dir[0], *arguments[1:]])
        assert "a16 " in capsys.readouterr().out
    else:
        if "weights=teachers" in command:
            train_short_run("teachers", "roster=a64")
        if dataset := re.search(r"dataset=([\w/-]+)", command):
            run_directory = train_short_run("online", "keep_state=true").run_dir[0]
            run_cli_in_process(run_directory, "--minari", dataset[1], main=export_main)
        test_overrides = list(SMALL_RUN_OVERRIDES)
        if "slurm" in command:
            test_overrides.append("dry_run=true")
        if "mario" in command:
            test_overrides.append("roster=luigi")
        if "optuna" in command:
            test_overrides += ["hydra.sweeper.n_trials=1", "trial.seeds=2"]
        arguments = [
            *(argument for argument in arguments if "=" not in argument),
            *combine_overrides([argument for argument in arguments if "=" in argument], test_overrides),
        ]
        # joblib keeps its workers alive until the process that started them exits, so it needs a subprocess.
        output = run_cli(*arguments) if "joblib" in command else run_cli_in_process(*arguments)
        assert re.search(r"Runs?: |Disk: |mean score|gamma: 0.95", output)


@pytest.mark.parametrize("code", PROGRAMS, ids=lambda code: code.splitlines()[0])
def test_documented_program_runs(code, working_directory):
    exec(code, {})
    assert list(working_directory.glob("outputs/runs/*/*/result.json"))


def test_links_and_anchors_exist():
    for page in PAGES:
        for target, anchor in find_links(page):
            assert target.exists(), (page, target)
            assert not anchor or anchor in find_anchors(target), (page, target, anchor)


def test_readme_links_to_every_page():
    assert PAGES.keys() - {target for target, _ in find_links(README_PATH)} == {README_PATH}


def test_make_targets_exist():
    makefile = (REPOSITORY_ROOT / "Makefile").read_text()
    for page, text in PAGES.items():
        for target in re.findall(r"(?:`|^)make ([a-z0-9-]+)", text, re.M):
            assert f"\n{target}:" in makefile, (page, target)


def test_source_paths_and_benchmark_modules_exist():
    for page, text in PAGES.items():
        paths = re.findall(r"`(\w+/[\w/.]+\.(?:py|json|csv))`", text)
        paths += [f"benchmarks/{module}.py" for module in re.findall(r"python -m benchmarks\.(\w+)", text)]
        for path in paths:
            assert (REPOSITORY_ROOT / path).exists() or (REPOSITORY_ROOT / "grouplearn" / path).exists(), (page, path)


def test_api_reference_lists_every_public_name():
    top_level_paths = {path for path in API_ENTRIES if path.count(".") == 1}
    assert top_level_paths == {f"grouplearn.{name}" for name in grouplearn.__all__}


@pytest.mark.parametrize("path", API_ENTRIES)
def test_api_reference_matches_code(path):
    signature, members = API_ENTRIES[path]
    target = pkgutil.resolve_name(path)
    if not inspect.isclass(target):
        assert signature == format_signature(target)
        return
    assert members or issubclass(target, Exception)
    for name, member_signature in members:
        if inspect.isfunction(getattr(target, name, None)):
            assert member_signature == format_signature(getattr(target, name)), name
        else:
            assert not member_signature, name
            assert name in {*dir(target), *inspect.get_annotations(target), *target.__static_attributes__}
    if hasattr(target, "_fields"):  # a named tuple, which plug-ins may unpack
        assert tuple(name for name, _ in members) == target._fields


@pytest.mark.parametrize("config_group", ["selector", "epsilon", "decision", "solved"])
def test_documented_call_signature_matches_built_in_components(config_group):
    (signature,) = re.findall(rf"^\| `{config_group}` \| `(\(.*?\))` \|", API_REFERENCE, re.M)
    classes = [resolve_component(config_group, kind) for kind in BUILT_IN_COMPONENTS[config_group] if kind != "none"]
    assert {format_signature(component_class.__call__) for component_class in classes} == {signature}
