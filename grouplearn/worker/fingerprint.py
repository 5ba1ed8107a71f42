"""Computes a run's fingerprint: a hash of the code that its results depend on, found by following imports."""

import functools
import os
import re
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, get_args, get_type_hints

import psutil
from packaging.utils import canonicalize_name

from grouplearn.config.identity import hash_json
from grouplearn.envs.base import Spaces
from grouplearn.learners.factory import DevicePlacement, build_learner
from grouplearn.plugins import distributions, file_tracking, source_hashing
from grouplearn.plugins.registry import BUILT_IN_COMPONENTS, resolve_component
from grouplearn.settings import Condition, ExecutionSettings
from grouplearn.store import provenance
from grouplearn.store.provenance import Provenance
from grouplearn.worker import results_changes
from grouplearn.worker.train_run import train_run

BACKENDS = set(get_args(get_type_hints(ExecutionSettings)["backend"])) - {"auto"}
IMPORT_PATH_PATTERN = re.compile(r"(\w+([.:]\w+)+|\w+(\.\w+)*:.+)")  # lab.ideas.Mine, lab.ideas:Mine, lab.envs:Mine-v0

_read_source_cached = functools.cache(source_hashing.read_source)
# Pairs of a timestamp and the modules loaded by then. A module was imported after the last timestamp that lacks it.
_import_timestamps: list[tuple[float, frozenset[str]]] = []


def _get_earliest_import_time(module: str) -> float:
    """Return a lower bound on the time at which this process imported `module`."""
    return max(timestamp for timestamp, loaded_modules in _import_timestamps if module not in loaded_modules)


def record_loaded_modules() -> None:
    """Record which modules are loaded now, which bounds the import time of any module that is loaded later."""
    if not _import_timestamps:
        # The process's creation time is accurate to one second.
        _import_timestamps.append((psutil.Process().create_time() + 1, frozenset()))
    loaded_modules = frozenset(sys.modules)
    if loaded_modules == _import_timestamps[-1][1]:
        _import_timestamps.pop()
    _import_timestamps.append((time.time(), loaded_modules))


@dataclass(frozen=True)
class FingerprintedCode:
    """The source files and packages that a run's results depend on, and one hash of them all."""

    files: dict[str, str]  # source paths, by module name
    digests: dict[str, str]  # hashes of the source, by module name
    provenance: Provenance

    @functools.cached_property
    def fingerprint(self) -> str:
        """The hash, which is equal in all releases that give the same results."""
        builds = self.provenance.libraries.items()
        content = {
            "code": self.provenance.unreleased_modules,
            "packages": dict(distributions.get_canonical_version(name, build) for name, build in builds),
            "placement": self.provenance.placement,
            "results_changes": sorted(self.provenance.results_changes),
        }
        return hash_json(content, 10)

    def apply_results_changes(
        self, condition: Condition, placement: DevicePlacement, spaces: Spaces, env_revisions: frozenset[str]
    ) -> Self:
        """Return a copy with the results changes that affect `condition` on `placement`.

        `spaces` and `env_revisions` describe its environment, as in `RunProperties`.
        """
        properties = results_changes.RunProperties(
            condition=condition,
            spaces=spaces,
            backends=placement.get_backends(condition),
            device=placement.device,
            env_revisions=env_revisions,
            user_files=[file for module, file in self.files.items() if not _is_grouplearn_module(module)],
            libraries=list(self.provenance.libraries),
        )
        changes = results_changes.select_results_changes(properties)
        return replace(self, provenance=replace(self.provenance, results_changes=changes)) if changes else self

    def add_digest(self, name: str, digest: str) -> Self:
        """Return a copy that also depends on the `digest` of an input, which is listed among the modules as `name`."""
        new_provenance = replace(self.provenance, modules=self.provenance.modules | {name: digest})
        return replace(self, digests=self.digests | {name: digest}, provenance=new_provenance)

    def list_edits_since_planning(self) -> list[str]:
        """Return the files whose source in this process differs from the source that the sweep was planned with.

        Each file is read only once, since a worker imports the code when its first run starts.
        """
        return [
            file
            for module, file in self.files.items()
            if _read_source_cached(module, Path(file)).digest != self.digests[module]
        ]

    def list_edits_since_import(self) -> list[str]:
        """Return the source and data files that were modified after this process, such as a notebook, loaded them."""
        record_loaded_modules()
        return file_tracking.find_files_edited_since_import(list(self.files.values())) + [
            file for module, file in self.files.items() if os.path.getmtime(file) > _get_earliest_import_time(module)
        ]


def fingerprint_code(
    condition: Condition, placement: DevicePlacement, env_modules: Iterable[str], packages: Iterable[str]
) -> FingerprintedCode:
    """Collect and hash the code that a run of `condition` on `placement` depends on.

    `env_modules` define the environment and its wrappers. `packages` are the distributions that its factory declares.
    """
    walker = _ImportWalker(placement.get_backends(condition), packages={"gymnasium", *map(canonicalize_name, packages)})
    walker.visit_module(train_run.__module__)
    for group, spec in condition.components:
        # The module in a plug-in's `_target_` imports its definition, even if it is a partial, a closure or an alias.
        walker.visit_module(
            spec.kind.replace(":", ".") if spec.is_plugin else resolve_component(group, spec.kind).__module__
        )
        for option_value in file_tracking.collect_strings(spec.options):
            if IMPORT_PATH_PATTERN.fullmatch(option_value):
                walker.visit_module(option_value.replace(":", "."))
    for module in sorted(env_modules):
        walker.visit_module(module)
        walker.add_env_libraries(module)
    digests = dict(sorted(walker.digests.items()))
    library_names = sorted(walker.packages - {*distributions.NUMERIC_LIBRARIES, "grouplearn"})
    manifest = provenance.load_manifest()
    code_provenance = Provenance(
        release=manifest.release,
        backend=placement.backend,
        device=placement.device,
        modules=provenance.mark_released(digests, manifest),
        libraries={name: build for name in library_names if (build := distributions.get_build_id(name))},
        results_version=len(results_changes.RESULTS_CHANGES),
    )
    return FingerprintedCode(walker.files, digests, code_provenance)


def hash_training_modules() -> dict[str, str]:
    """Return the digest of each module of this package that some built-in condition's fingerprint covers."""
    walker = _ImportWalker(BACKENDS, packages=set())
    walker.visit_module(train_run.__module__)
    for group, kinds in BUILT_IN_COMPONENTS.items():
        for kind in kinds:
            walker.visit_module(resolve_component(group, kind).__module__)
    return walker.digests


@dataclass
class _ImportWalker:
    """Follows imports. Records source digests of grouplearn's and the user's modules, and names of libraries."""

    backends: set[str]
    packages: set[str]
    files: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    visited_modules: set[str] = field(default_factory=set)

    def visit_module(self, name: str) -> None:
        """Record the module `name`, its parent packages and, recursively, their imports."""
        for module in source_hashing.list_module_and_parents(name):
            if module in self.visited_modules:
                continue
            self.visited_modules.add(module)
            file = source_hashing.find_source_file(module)
            if file and (_is_grouplearn_module(module) or not self._add_library(module, file)):
                source = source_hashing.read_source(module, file)
                self.files[module], self.digests[module] = str(file), source.digest
                for imported in source.imports:
                    if self._should_follow_import(module, imported):
                        self.visit_module(imported.name)

    def _should_follow_import(self, module: str, imported: source_hashing.Import) -> bool:
        """Return False where grouplearn's `module` imports a library, or a backend that the run does not use."""
        if not _is_grouplearn_module(module):
            return True
        # Each backend is a package with the backend's name, which `build_learner` imports only if it is selected.
        is_lazy_factory_import = module == build_learner.__module__ and imported.is_in_function
        unused_backends = BACKENDS - self.backends
        is_unused_backend = is_lazy_factory_import and not unused_backends.isdisjoint(imported.name.split("."))
        return _is_grouplearn_module(imported.name) and not is_unused_backend

    def _add_library(self, module: str, file: Path) -> bool:
        """Record the distributions that provide `module`, and return whether it is a library's, not the user's."""
        top_level_name = module.partition(".")[0]
        if not source_hashing.is_installed(file):
            return False
        if top_level_name in sys.stdlib_module_names:
            return True
        providers = distributions.find_module_distributions(top_level_name)
        for name in set(providers) - {*distributions.NUMERIC_LIBRARIES, "gymnasium"}:
            self.packages.update([name, *distributions.get_dependencies(name)])
        return bool(providers)

    def add_env_libraries(self, env_module: str) -> None:
        """Record the libraries that `env_module` imports, if it is an installed environment's module.

        Its engine may be only an optional dependency of its distribution, as Box2D is of Gymnasium.
        """
        if env_module not in self.files and (file := source_hashing.find_source_file(env_module)):
            for imported in source_hashing.read_source(env_module, file).imports:
                if not imported.is_in_function:  # function-level imports are for rendering
                    self.visit_module(imported.name.partition(".")[0])


def _is_grouplearn_module(module: str) -> bool:
    return module.partition(".")[0] == "grouplearn"
