"""Finds the source files of modules, lists their imports and hashes them, without importing them."""

import ast
import functools
import hashlib
import importlib.machinery
import importlib.util
import io
import json
import sysconfig
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from grouplearn.utils.atomic_io import read_json, write_json

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
MODULE_SUFFIXES = [*importlib.machinery.EXTENSION_SUFFIXES, ".py"]  # in the order that Python tries them
STDLIB_DIRECTORY = sysconfig.get_path("stdlib")
_PARSER_SOURCE = Path(__file__).read_bytes()


class Import(NamedTuple):
    """One name that a source file imports, and whether the import statement is inside a function."""

    name: str  # a module, or a name inside one
    is_in_function: bool


class SourceInfo(NamedTuple):
    """The digest and the imports of a source file."""

    digest: str
    imports: list[Import]


def find_source_file(module: str) -> Path | None:
    """Return the source or extension file of the dotted name `module`, or None if it has none."""
    top_module, *submodules = module.split(".")
    try:
        spec = importlib.util.find_spec(top_module) if top_module.isidentifier() and top_module != "__main__" else None
    except ValueError:  # a dynamically created module, which has no __spec__
        return None
    if spec is None:
        return None
    if not submodules:
        return Path(spec.origin) if spec.origin and spec.has_location else None
    stems = [Path(package, *submodules) for package in spec.submodule_search_locations or []]
    candidates = (
        Path(f"{name}{suffix}") for stem in stems for name in (stem / "__init__", stem) for suffix in MODULE_SUFFIXES
    )
    return next((file for file in candidates if file.is_file()), None)


def list_module_and_parents(name: str) -> list[str]:
    """Return the modules that importing `name` runs: ["a", "a.b", "a.b.c"] for "a.b.c"."""
    components = name.split(".")
    return [".".join(components[: depth + 1]) for depth in range(len(components))]


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Return whether `path` is a user file: not a file of this package, an installed library or the system."""
    return not (path.startswith(("<", "/proc/", "/sys/", "/dev/", f"{PACKAGE_DIRECTORY}/")) or is_installed(Path(path)))


def is_installed(file: Path) -> bool:
    """Return whether `file` is in the standard library or in an installed distribution."""
    return file.is_relative_to(STDLIB_DIRECTORY) or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def read_source(module: str, file: Path) -> SourceInfo:
    """Return the digest and imports of `file`, which defines `module`.

    The digest of Python source ignores comments, docstrings and blank lines. Any other file is hashed as bytes.
    """
    content = file.read_bytes()
    if file.suffix == ".py":
        try:
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            return (
                _parse_with_disk_cache(file, content, package)
                if file.is_relative_to(PACKAGE_DIRECTORY)
                else _parse_source(content, package)
            )
        except (SyntaxError, ValueError):  # Python reports the error if the module is imported
            pass
    return SourceInfo(_hash_bytes(content), [])


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@functools.cache
def _parse_with_disk_cache(file: Path, content: bytes, package: str) -> SourceInfo:
    """Call `_parse_source`, caching the result in the `__pycache__` directory beside `file`.

    Parsing this package would otherwise add 0.2 s to each command and worker.
    """
    cache_file = file.parent / "__pycache__" / f"{file.stem}.source.json"
    key = _hash_bytes(content + package.encode() + _PARSER_SOURCE)
    if cached := read_json(cache_file).get(key):
        return SourceInfo(cached[0], [Import(*fields) for fields in cached[1]])
    source = _parse_source(content, package)
    with suppress(OSError):  # the installation may be read-only
        write_json(cache_file, {key: source})
    return source


@functools.cache
def _parse_source(content: bytes, package: str) -> SourceInfo:
    """Return the digest and imports of the source `content`. Relative imports are resolved against `package`."""
    text = importlib.util.decode_source(content)
    statements = list(_iterate_statements(ast.parse(text), in_function=False))
    imports = [
        Import(name, in_function) for node, in_function in statements for name in _get_imported_names(node, package)
    ]
    lines = _extract_code_lines(text, [node for node, _ in statements])
    return SourceInfo(_hash_bytes(json.dumps(lines).encode()), imports)


def _iterate_statements(node: ast.AST, in_function: bool) -> Iterator[tuple[ast.AST, bool]]:
    """Yield each statement under `node` with whether it is inside a function. Skip `if TYPE_CHECKING` bodies."""
    in_function = in_function or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    is_type_checking_block = isinstance(node, ast.If) and getattr(node.test, "id", None) == "TYPE_CHECKING"
    blocks = ["orelse"] if is_type_checking_block else ["body", "orelse", "handlers", "finalbody", "cases"]
    for block in blocks:
        for statement in getattr(node, block, []):
            yield statement, in_function
            yield from _iterate_statements(statement, in_function)


def _get_imported_names(node: ast.AST, package: str) -> list[str]:
    """Return the absolute names that the statement `node` in `package` imports."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".") if package else []):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return [f"{base}.{alias.name}" for alias in node.names]
    return []


def _extract_code_lines(text: str, statements: list[ast.AST]) -> list[str]:
    """Return the lines of `text` without comments, blank lines and the docstrings among `statements`.

    The digest uses text instead of the AST, because AST dumps differ between Python versions.
    """
    lines = text.split("\n")
    if "#" in text:  # tokenizing is slow
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT:
                row, column = token.start
                lines[row - 1] = lines[row - 1][:column]
    for node in statements:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and node.end_lineno:
            first_row, last_row = node.lineno - 1, node.end_lineno - 1
            surrounding_code = (
                lines[first_row].encode()[: node.col_offset] + lines[last_row].encode()[node.end_col_offset :]
            )
            lines[first_row : last_row + 1] = [surrounding_code.decode(), *[""] * (last_row - first_row)]
    return [line.rstrip() for line in lines if line.strip()]
