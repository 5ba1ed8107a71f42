"""Generates `--help` and docs/options.md from the docstrings of the settings and the built-in components."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from itertools import pairwise

from grouplearn.config.experiments import find_experiment_files
from grouplearn.config.locations import CONF_DIRECTORY
from grouplearn.config.parse import SECTIONS
from grouplearn.plugins import registry
from grouplearn.settings import AGENT_SECTIONS, AgentSettings, ExecutionSettings, TeamSettings, TrialSettings
from grouplearn.utils.formatting import format_override_value

USAGE = """\
Trains DQN and SAC agents, alone or in groups. Finished runs are skipped and interrupted ones resume.

  python -m grouplearn                                     one run: a64_a16 on CartPole
  python -m grouplearn +experiment=three_agent -m 'seed=range(10)'
  python -m grouplearn -m roster=a16,a64_a16 learner.lr=1e-4,1e-3 'seed=range(50)'
  python -m grouplearn.status [OUTPUT_DIR]                 the runs in a directory, and their progress
  python -m grouplearn.report [OUTPUT_DIR]                 tables, figures and an HTML report
  python -m grouplearn.play RUN_DIR                        evaluate a run and record a GIF
  python -m grouplearn.export RUN_DIR --minari ID          write its replay buffers as a Minari dataset

  --cfg job --resolve   print the config that the overrides resolve to
  --config-dir DIR      also read config files, sweeps/ and plug-ins from DIR
"""

HelpRow = tuple[str, str]
"""A key and its description."""


def _unwrap_docstring(docstring: str) -> str:
    return " ".join(docstring.split())


def _read_field_docstrings(cls: type, prefix: str) -> Iterator[HelpRow]:
    """Yield a row for each field of `cls` that has a docstring, with `prefix` before the field name."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    for declaration, next_statement in pairwise(definition.body):
        if isinstance(declaration, ast.AnnAssign) and isinstance(next_statement, ast.Expr):
            text, annotation = (
                _unwrap_docstring(ast.literal_eval(next_statement.value)),
                ast.unparse(declaration.annotation),
            )
            if annotation.startswith("Literal["):
                values = map(format_override_value, ast.literal_eval(annotation.removeprefix("Literal")))
                text += f" One of: {', '.join(values)}."
            yield prefix + ast.unparse(declaration.target), text


def build_help_sections() -> dict[str, list[HelpRow]]:
    """Return the rows of the help text, by section title."""
    group_rows = [("+experiment", ", ".join(find_experiment_files()))]
    agent_groups = "algorithm", "network", "selector", "epsilon", "sharing", "decision", "mixer", "communication"
    for group in ("env", "protocol", "roster", *agent_groups):
        options = ", ".join(sorted(path.stem for path in (CONF_DIRECTORY / group).glob("*.yaml")))
        if group == "roster":
            options += ", or any widths, as in a128_a8"
        group_rows.append((group, options))
    group_rows.append(("callback", "none, or the NAME of a file callback/NAME.yaml in your --config-dir"))
    value_rows = [("seed", "Seed of every random generator in the run. An experiment defaults to seeds 0 to 9.")]
    value_rows += [row for name, cls in SECTIONS.items() for row in _read_field_docstrings(cls, f"{name}.")]
    value_rows += _read_field_docstrings(TeamSettings, "")
    value_rows.append(
        ("dataset", "The id of a local Minari dataset to train from. The environment is then only evaluated.")
    )
    agent_rows = [
        (
            "agents.NAME.KEY",
            f"Override any key or config group of these sections for agent NAME only: {', '.join(AGENT_SECTIONS)}.",
        )
    ]
    sections = {"Config groups": group_rows, "Values": value_rows}
    sections["Per-agent settings"] = [*agent_rows, *_read_field_docstrings(AgentSettings, "agents.NAME.")]
    for group, kinds in registry.BUILT_IN_COMPONENTS.items():
        rows = []
        for kind in kinds:
            cls = registry.resolve_component(group, kind)
            rows += [
                (f"{group}.kind={kind}", _unwrap_docstring(cls.__doc__)),
                *_read_field_docstrings(cls, f"{group}."),
            ]
        if rows:
            sections[f"Kinds of {group}"] = rows
    sections["Execution settings (not in the condition id)"] = [
        *_read_field_docstrings(ExecutionSettings, ""),
        *_read_field_docstrings(TrialSettings, "trial."),
    ]
    return sections


def format_help_text() -> str:
    """Return the output of `--help`."""
    lines = [USAGE]
    for title, rows in build_help_sections().items():
        lines.append(title)
        for key, text in rows:
            indent = 4 if title.startswith("Kinds") and "=" not in key else 2
            label = f"{' ' * indent}{key} ".ljust(31)
            lines += textwrap.wrap(text, 118, initial_indent=label, subsequent_indent=" " * 31, break_on_hyphens=False)
        lines.append("")
    return "\n".join(lines).rstrip()


def format_options_markdown() -> str:
    """Return the content of docs/options.md."""
    lines = [
        "# Options",
        "",
        "`python -m grouplearn --help` prints this list, and `make docs` writes this page from it.",
        "Defaults depend on the environment and protocol: add `--cfg job --resolve` to a command to print its config.",
    ]
    for title, rows in build_help_sections().items():
        lines += ["", f"## {title}", "", "| Key | Meaning |", "|---|---|"]
        lines += [f"| **`{key}`** | {text} |" if "=" in key else f"| `{key}` | {text} |" for key, text in rows]
    return "\n".join(lines) + "\n"
