"""Checks that the working tree reproduces an older commit's results byte for byte, and can continue its runs.

    python -m benchmarks.compare_release [COMMIT] [-k REGEX] [--python PATH]

For each case, the working tree trains from scratch, reuses the commit's finished run, resumes its checkpoint, and
extends its half-budget run. All four results must equal the commit's finished run. If an entry of `RESULTS_CHANGES`
affects the case, the commit's run must be stale instead. The commit's runs are cached in CACHE_DIRECTORY.
"""

import argparse
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from benchmarks import compare_release_baseline as baseline
from benchmarks.compare_release_cases import CASES
from benchmarks.release_manifest import assume_released
from grouplearn.store import provenance
from grouplearn.utils.atomic_io import read_json
from grouplearn.utils.errors import SweepError, UsageError

LATEST_RELEASE = "e2216be"  # 0.3.1
REPOSITORY = Path(__file__).resolve().parents[1]
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "grouplearn", "compare_release")
COMPARED_FILES = ("episodes.csv", "evaluations.csv", "weights.safetensors", "samples.safetensors")
EXPECTED_STATUSES = {baseline.FINISHED: "finished", baseline.INTERRUPTED: "resumable", baseline.SHORTER: "extended"}
PRINT_ENVIRONMENT_SCRIPT = """
import importlib.metadata, platform
names = {"numpy", "numba", "torch", "gymnasium", "box2d", "box2d-py", "ale-py", "minatar", "gym-super-mario-bros"}
installed = {(dist.name.lower().replace("_", "-"), dist.version) for dist in importlib.metadata.distributions()}
print(platform.node(), platform.python_version(), sorted(pair for pair in installed if pair[0] in names))
"""


def run_git(*arguments: str) -> bytes:
    """Run git with `arguments` in the repository, and return its standard output."""
    return subprocess.run(["git", *arguments], cwd=REPOSITORY, check=True, stdout=subprocess.PIPE).stdout


def compute_digest(*values: object) -> str:
    """Return a short hash of `values`, for the name of a cache directory."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:10]


def export_commit(commit: str) -> Path:
    """Return a cached directory with the files of `commit`."""
    sha = run_git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
    source_directory = CACHE_DIRECTORY / sha / "source"
    with FileLock(CACHE_DIRECTORY / f"{sha}.lock"):
        if not source_directory.exists():
            with tarfile.open(fileobj=io.BytesIO(run_git("archive", sha))) as archive:
                archive.extractall(source_directory.with_suffix(".partial"), filter="data")
            source_directory.with_suffix(".partial").rename(source_directory)
    return source_directory


def train_baselines(source_directory: Path, python: str, case_names: list[str]) -> dict[str, Path]:
    """Return the cache directory of each of `case_names`.

    The interpreter `python` trains the cases that are not cached, with the code in `source_directory`.
    """
    platform_description = subprocess.run(
        [python, "-c", PRINT_ENVIRONMENT_SCRIPT], check=True, stdout=subprocess.PIPE
    ).stdout
    cache_directory = source_directory.with_name(
        compute_digest(platform_description, baseline.EPISODE_COUNT, baseline.SHARED_OVERRIDES)
    )
    directories = {name: cache_directory / f"{name}-{compute_digest(CASES[name])}" for name in case_names}
    with FileLock(cache_directory / ".lock"):
        if missing_cases := {str(path): CASES[name].split() for name, path in directories.items() if not path.exists()}:
            print(f"Training {len(missing_cases)} cases at the older commit, into {cache_directory}.", flush=True)
            command = [python, baseline.__file__, str(source_directory / "examples/my_lab"), json.dumps(missing_cases)]
            environment_variables = os.environ | {"PYTHONPATH": str(source_directory)}
            subprocess.run(command, cwd=source_directory, env=environment_variables, check=True)
    return directories


def list_differences(expected_run: Path, actual_run: Path) -> list[str]:
    """Return the names of what differs between the finished run directories `expected_run` and `actual_run`."""
    differences = [
        name for name in COMPARED_FILES if (expected_run / name).read_bytes() != (actual_run / name).read_bytes()
    ]
    expected, actual = (json.loads((run / "result.json").read_bytes())["agents"] for run in (expected_run, actual_run))
    if json.dumps(expected, sort_keys=True) != json.dumps(actual, sort_keys=True):  # as text, so that NaN equals NaN
        differences.append("result.json")
    if expected_run.parent.name != actual_run.parent.name:
        differences.append("condition id")
    return differences


def has_stored_start(run_directory: Path, stored_output: Path) -> bool:
    """Return whether `run_directory` continued the run in `stored_output`.

    It compares the first rows of times.csv, whose CPU times would differ after retraining.
    """
    (stored_times,) = stored_output.glob("runs/*/seed*/times.csv")
    return stored_times.read_bytes().splitlines()[:3] == (run_directory / "times.csv").read_bytes().splitlines()[:3]


def compare_case(overrides: list[str], case_directory: Path, config_directory: Path) -> tuple[bool, str]:
    """Return whether the working tree reproduces the runs in `case_directory`, and a description of the outcome.

    `overrides` define the case, and `config_directory` contains its plug-ins.
    """
    if not case_directory.exists():
        return False, "the older commit could not train it"
    (expected_run,) = (case_directory / baseline.FINISHED).glob("runs/*/seed*")
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_root = Path(shutil.copytree(case_directory, Path(temporary_directory, "outputs")))
        runs = {"from scratch": baseline.train_case(overrides, output_root / "scratch", config_directory)}
        stored, current = read_provenance(expected_run), read_provenance(runs["from scratch"].run_directory)
        if changes := provenance.list_results_changes(stored, current):
            status = baseline.train_case(overrides, output_root / baseline.FINISHED, config_directory).planned_status
            differences = list_differences(expected_run, runs["from scratch"].run_directory)
            return status == "stale", f"{status}, {'different' if differences else 'identical'}. {' '.join(changes)}"
        if any(module.startswith("grouplearn.") for module in stored.unreleased_modules):
            overrides = [*overrides, "reuse=any"]  # the commit is not a release, so only its bytes can be checked
        runs |= {
            name: baseline.train_case(overrides, output_root / name, config_directory) for name in EXPECTED_STATUSES
        }
        failures = []
        for name, run in runs.items():
            if run.planned_status != EXPECTED_STATUSES.get(name, "new"):
                failures.append(f"{name}: planned as {run.planned_status}. {run.plan_notes}")
            if name in EXPECTED_STATUSES and not has_stored_start(run.run_directory, case_directory / name):
                failures.append(f"{name}: trained from scratch")
            if differences := list_differences(expected_run, run.run_directory):
                failures.append(f"{name}: differs in {', '.join(differences)}")
    return not failures, "; ".join(failures) or "identical"


def read_provenance(run_directory: Path) -> provenance.Provenance:
    """Return the provenance stored in the run.json of `run_directory`."""
    stored = provenance.parse_provenance(read_json(run_directory / "run.json"))
    assert stored is not None
    return stored


@assume_released()
def main() -> None:
    """Compare the cases that the command line selects, and exit with status 1 if any fails."""
    parser = argparse.ArgumentParser("python -m benchmarks.compare_release", description=__doc__.splitlines()[0])
    parser.add_argument("commit", nargs="?", default=LATEST_RELEASE)
    parser.add_argument("-k", default="", metavar="REGEX", help=f"only the matching cases of: {', '.join(CASES)}")
    parser.add_argument("--python", default=sys.executable, help="the interpreter (and libraries) that runs COMMIT")
    arguments = parser.parse_args()
    case_names = [name for name in CASES if re.search(arguments.k, name)]
    if not case_names:
        parser.error(f"-k {arguments.k} matches no case.")
    source_directory, failure_count = export_commit(arguments.commit), 0
    for name, case_directory in train_baselines(source_directory, arguments.python, case_names).items():
        try:
            passed, outcome = compare_case(CASES[name].split(), case_directory, source_directory / "examples/my_lab")
        except (SweepError, UsageError) as error:
            passed, outcome = False, str(error)
        failure_count += not passed
        print(f"{'ok  ' if passed else 'FAIL'}  {name:<28}{outcome}", flush=True)
    print(f"{len(case_names) - failure_count} of {len(case_names)} cases passed against {arguments.commit}.")
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
