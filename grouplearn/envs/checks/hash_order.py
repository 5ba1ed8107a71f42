"""Rejects an environment that depends on string hashes, such as on set order. Python randomizes them per process."""

import ast
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing

from loky import ProcessPoolExecutor

from grouplearn.envs.adapter.validation import InvalidEnvError
from grouplearn.envs.checks.determinism import AdaptedEnv, EnvCheckResult, find_differing_attributes, repeat_check
from grouplearn.plugins import source_hashing

HASH_SEEDS = ("1", "2", "3", "4")  # several, because two seeds often give a small set the same order
TRUSTED_PACKAGES = ("gymnasium", "grouplearn", "mpe2", "pettingzoo", "typing")


def may_depend_on_hash_order(modules: Iterable[str]) -> bool:
    """Return whether `modules`, or user modules that they import, create a set or call `hash`.

    This static check avoids the cost of starting the subprocesses of `check_hash_seeds`.
    """
    root_modules = {module for module in modules if module.partition(".")[0] not in TRUSTED_PACKAGES}
    pending, visited = list(root_modules), set(root_modules)
    while pending:
        module = pending.pop()
        file = source_hashing.find_source_file(module)
        if not (file and file.suffix == ".py" and (module in root_modules or source_hashing.is_user_file(str(file)))):
            continue
        if any(map(_is_hash_dependent, ast.walk(ast.parse(file.read_bytes())))):
            return True
        imported = {
            name
            for statement in source_hashing.read_source(module, file).imports
            for name in source_hashing.list_module_and_parents(statement.name)
        }
        pending += imported - visited
        visited |= imported
    return False


def _is_hash_dependent(node: ast.AST) -> bool:
    match node:
        case ast.Set() | ast.SetComp() | ast.Name(id="set" | "frozenset" | "hash"):
            return True
        case ast.BinOp(left=ast.Call(func=ast.Attribute(attr="keys" | "items"))):  # as in a.keys() - b
            return True
    return False


def check_hash_seeds(make_env: Callable[[], AdaptedEnv], expected: EnvCheckResult) -> None:
    """Repeat the environment check on `make_env()` in one subprocess for each of `HASH_SEEDS`.

    Raise InvalidEnvError if a result differs from `expected`, the result in this process.
    """
    with ExitStack() as stack:
        executors = [stack.enter_context(ProcessPoolExecutor(1, env={"PYTHONHASHSEED": seed})) for seed in HASH_SEEDS]
        for executor in executors:  # start the processes concurrently, but open the environment sequentially
            executor.submit(_import_this_module)
        for executor in executors:
            future = executor.submit(_repeat_check_in_new_env, make_env, expected.long_step_count)
            # The environment may exist in this process only, as in a notebook. A worker would report that error.
            if future.exception():
                return
            actual = future.result()
            if actual.digests != expected.digests or find_differing_attributes(expected.snapshot, actual.snapshot):
                raise InvalidEnvError(
                    "The same seeds and actions give different episodes in another process, so each worker and a "
                    "saved agent would see a different environment. The most common cause is the iteration order of "
                    "a set of strings, or hash() of a string, which depend on PYTHONHASHSEED. Iterate over "
                    "sorted(the_set), and replace hash(text) with zlib.crc32(text.encode())."
                )


def _import_this_module() -> None:
    """Do nothing. Unpickling this function in a subprocess imports this module, and with it Gymnasium."""


def _repeat_check_in_new_env(make_env: Callable[[], AdaptedEnv], long_step_count: int) -> EnvCheckResult:
    with closing(make_env()) as env:
        return repeat_check(env, long_step_count)
