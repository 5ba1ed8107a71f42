"""Looks up installed distributions: which ones provide a module, and their versions and dependencies."""

import functools
import importlib.metadata
import zlib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# Every run records the versions of these. A new version can change floating-point rounding but not the algorithm,
# so it does not make finished runs stale. The report warns when versions are mixed.
NUMERIC_LIBRARIES = ("numpy", "numba", "torch")

# Maps a version to a canonical one with identical results, as `benchmarks.compare_release --python` shows.
EQUIVALENT_VERSIONS = {
    ("box2d", "2.3.8"): "2.3.10",
    **{("gymnasium", later): "1.2.2" for later in ("1.2.3", "1.3.0", "1.4.0")},
}

_get_distributions_by_module = functools.cache(importlib.metadata.packages_distributions)


@functools.cache
def _find_distribution(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


@functools.cache
def get_version(name: str) -> str | None:
    """Return the installed version of the distribution `name`, or None if it is not installed."""
    distribution = _find_distribution(name)
    return distribution.version if distribution else None


def get_canonical_version(name: str, version: str) -> tuple[str, str]:
    """Return the distribution and version that stand for every build with the results of `name` at `version`."""
    if name == "box2d-py":  # it has no wheels, so a local build is the published one
        name, version = "box2d", version.partition("+")[0]
    return name, EQUIVALENT_VERSIONS.get((name, version), version)


def find_module_distributions(top_module: str) -> list[str]:
    """Return the canonical names of the distributions that provide the top-level module `top_module`."""
    # Most distributions are named after their module. Try that first, since searching them all takes 0.2 s.
    names = [top_module] if _find_distribution(top_module) else _get_distributions_by_module().get(top_module, [])
    return [canonicalize_name(name) for name in names]


@functools.cache
def get_dependencies(name: str) -> list[str]:
    """Return the installed direct dependencies of the distribution `name`, excluding those of its extras."""
    distribution = _find_distribution(name)
    if distribution is None:
        return []
    requirements = [Requirement(line) for line in distribution.requires or [] if "extra" not in line]
    return [canonicalize_name(requirement.name) for requirement in requirements if _find_distribution(requirement.name)]


@functools.cache
def get_build_id(name: str) -> str | None:
    """Return the version of the distribution `name`, or None if it is not installed.

    The code of a distribution installed from a directory or from git can change without a new version, so a checksum of
    its files is appended.
    """
    distribution = _find_distribution(name)
    if distribution is None or not distribution.read_text("direct_url.json"):
        return get_version(name)
    hashes = sorted(file.hash.value for file in distribution.files or [] if file.hash and file.suffix in (".py", ".so"))
    return f"{distribution.version}+{zlib.crc32(str(hashes).encode()):x}"
