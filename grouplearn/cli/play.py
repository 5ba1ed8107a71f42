"""python -m grouplearn.play RUN_DIR: evaluates a saved run, and records its agents side by side as a GIF."""

import argparse
import math
import os
import statistics
from contextlib import closing
from pathlib import Path

from grouplearn.settings import TEAM_NAME, ComponentSpec
from grouplearn.utils.command_line import handle_cli_errors, parse_arguments
from grouplearn.utils.errors import UsageError

HEADLESS_ENVIRON = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}


def build_variant_env(env: ComponentSpec, overrides: list[str]) -> ComponentSpec:
    """Return the variant of `env` with the OPTION=VALUE strings in `overrides`, checked as eval.env_overrides is."""
    from grouplearn.config.env_variants import parse_variant_overrides
    from grouplearn.config.overrides import parse_override_values, split_overrides
    from grouplearn.config.parse import parse_component
    from grouplearn.envs.variants import apply_env_overrides
    from grouplearn.sweep.preflight import inspect_env, inspect_variant

    options = {}
    for key, text in split_overrides(overrides).items():
        name = key.removeprefix("env.")
        options[name], *other_values = parse_override_values(f"env.{name}", text)
        if other_values:
            raise UsageError(f"--env {key}={text}: give one value at a time.")
    variant = apply_env_overrides(env, parse_variant_overrides(env, options, parse_component))
    inspect_variant(variant, inspect_env(env).spaces)
    return variant


def evaluate_run(arguments: argparse.Namespace) -> None:
    """Print the scores of the run that the parsed `arguments` name, and record a GIF unless `--no-video` is set."""
    from tabulate import tabulate

    from grouplearn.cli import video
    from grouplearn.cli.play_metrics import measure_episodes
    from grouplearn.store.conditions import list_env_imports
    from grouplearn.store.policies import allow_user_code, resolve_agent_name, restore_policy
    from grouplearn.store.stored_run import StoredRun
    from grouplearn.training.factory import build_env_factory
    from grouplearn.utils.seeding import make_rng

    run = StoredRun.open(arguments.run_dir)
    condition = run.condition
    printed_names = condition.scored_names
    if arguments.agent:
        is_scored = arguments.agent in printed_names
        printed_names = [arguments.agent if is_scored else resolve_agent_name(run, arguments.agent)]
    agent_names = [TEAM_NAME] if condition.is_simultaneous else printed_names  # a team acts in the same episodes
    member_names = condition.agent_names if condition.is_simultaneous else []
    allow_user_code(list_env_imports(condition.env), arguments.trust_code, arguments.config_dir)
    policies = {
        name: restore_policy(run, name, arguments.trust_code, arguments.config_dir, as_evaluated=True)
        for name in agent_names
    }
    episode_count = condition.eval.episodes if arguments.episodes is None else arguments.episodes
    seed = run.metadata["seed"] if arguments.seed is None else arguments.seed
    if episode_count < 1 or seed < 0:
        raise UsageError("--episodes must be 1 or more, and --seed 0 or more.")
    video_path = Path(arguments.to or run.path / "play.gif").expanduser()
    is_writable = os.path.isdir(video_path.parent) and os.access(video_path.parent, os.W_OK)
    if not arguments.no_video and not (is_writable and video_path.suffix == ".gif"):
        raise UsageError(f"Cannot write {video_path}. Set --to to a .gif path in an existing, writable directory.")

    env_spec = build_variant_env(condition.env, arguments.env) if arguments.env else condition.env
    env_factory, rows, comparable_scores = build_env_factory(env_spec, run.metadata["seed"]), [], {}
    with closing(env_factory.make_env(evaluation=True)) as env:
        metrics_by_agent: dict[str, dict[str, list[float]]] = {}
        for name, policy in policies.items():
            rng = make_rng(seed, "final")  # with the run's seed, this repeats its final evaluation
            metrics_by_agent |= measure_episodes(
                env, policy, rng, episode_count, name, member_names, env_factory.outcome_keys
            )
        for name in printed_names:
            metrics = metrics_by_agent[name]
            if (env_spec, episode_count, seed) == (condition.env, condition.eval.episodes, run.metadata["seed"]):
                comparable_scores[name] = metrics["length" if condition.eval.measure == "length" else "return"]
            rows.append(
                {"agent": name, "episodes": episode_count}
                | {key: statistics.fmean(values) for key, values in metrics.items()}
            )
    print(tabulate(rows, "keys", floatfmt=".2f"))
    for agent_result in run.result["agents"] if run.result else []:
        name, score = agent_result["agent"], agent_result["score"]
        scores = comparable_scores.get(name)
        if scores and not math.isclose(statistics.fmean(scores), score, rel_tol=1e-4, abs_tol=1e-6):
            print(
                f"{name} scored {score:.2f} on these episodes after training. The environment, the code or the "
                "machine has changed since."
            )
    if not arguments.no_video:
        video.record_video(env_factory, policies, seed, video.ACTION_NAMES.get(condition.env.kind, ()), video_path)
        print(f"Video: {video_path.absolute()}")


def main(argv: list[str] | None = None) -> None:
    """Run the play command with the arguments `argv`, by default those of `sys.argv`."""
    parser = argparse.ArgumentParser("python -m grouplearn.play", description="Evaluate a saved run and record a GIF.")
    parser.add_argument("run_dir")
    parser.add_argument("--agent", help="only this agent")
    parser.add_argument("--episodes", type=int, help="greedy episodes per agent (default: as after training)")
    parser.add_argument("--seed", type=int, help="evaluation seed (default: the run's, which repeats its score)")
    parser.add_argument(
        "--env", action="append", metavar="OPTION=VALUE", help="change an option of env, as in level=2-1 (repeatable)"
    )
    parser.add_argument("--to", metavar="FILE.gif", help="default: RUN_DIR/play.gif")
    parser.add_argument("--no-video", action="store_true")
    parser.add_argument("--trust-code", action="store_true", help="import the plug-in code that the run names")
    parser.add_argument("--config-dir", metavar="DIR", help="the directory that contains that code")
    for name, value in HEADLESS_ENVIRON.items():
        os.environ.setdefault(name, value)
    with handle_cli_errors():
        evaluate_run(parse_arguments(parser, argv))
