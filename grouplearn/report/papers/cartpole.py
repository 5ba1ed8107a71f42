"""Group learning on CartPole: Tables 5 and 6, Figures 4 and 6, and the paper's claims."""

import functools

import numpy as np

from grouplearn.report.data import curves
from grouplearn.report.data.condition_results import ConditionResults, LogColumns
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Figure, PanelGrid, Row, Table
from grouplearn.report.papers import coverage, verdict
from grouplearn.report.papers.claims import GROUP_LEARNING, Claim, ConditionMetric, SampleSpec, get_protocol_overrides
from grouplearn.report.papers.published import load_published_results
from grouplearn.report.papers.verdict import PaperSection
from grouplearn.report.plots import learning_curves
from grouplearn.report.stats import estimates
from grouplearn.state import Array

TABLE_TITLES = {5: "Table 5. Two agents on CartPole", 6: "Table 6. Three agents on CartPole"}
EXPERIMENTS = {5: "two_agent", 6: "three_agent"}  # by table number
PUBLISHED_SEED_COUNT = 10
MISPRINTED_CELL, CORRECTED_MEAN = ("A64&A32_PB-ε/2", "a64"), 190.7
EQUAL_STEPS = ("train.episodes=null", "train.max_steps=12000")
PAPER_WINDOW = 50  # episodes in the moving mean of the paper's training curves
AUTHORS_MEASURE = {"code": "the first greedy episode", "text": "the agent's own training episodes among the last 100"}
SELECTOR_TITLES = {"": "Solo", "performance": "Performance-based selection", "random": "Random selection"}
FIGURES = {
    "figure4": ("Figure 4. Two agents, standard ε", 5, "standard"),
    "figure4_half": ("Figure 4, continued. Two agents, half ε", 5, "half"),
    "figure6": ("Figure 6. Three agents", 6, "standard"),
}
"""Maps each curve figure's name to its title, and to the table number and the ε schedule of its conditions."""


@functools.cache
def _load_published_rows(table_number: int) -> list[Row]:
    return [
        {str(key): value for key, value in row.items()}
        for row in load_published_results("cartpole").astype(object).fillna("").to_dict("records")
        if row["table"] == table_number
    ]


def _build_overrides(published_row: Row, protocol: str) -> tuple[str, ...]:
    """Return the overrides of `published_row` under `protocol`, without defaults, so each condition has one form."""
    choices = {"protocol": protocol} | {key: published_row[key] for key in ("roster", "selector", "epsilon")}
    return tuple(f"{key}={name}" for key, name in choices.items() if name not in ("", "code", "random", "standard"))


def get_overrides_by_label(table_number: int, protocol: str) -> dict[str, tuple[str, ...]]:
    """Map each condition label in the published table `table_number` to its overrides under `protocol`."""
    return {row["label"]: _build_overrides(row, protocol) for row in _load_published_rows(table_number)}


def _format_protocol_suffix(protocol: str) -> str:
    return "" if protocol == "code" else f"_{protocol}"


def _compute_authors_measure(condition: ConditionResults, agent: str, protocol: str) -> Array:
    """Return each run's episode length for `agent`, over the episodes that `AUTHORS_MEASURE[protocol]` describes."""
    if protocol == "code":
        return condition.compute_log_metric(
            condition.evaluation_logs, agent, lambda log, name: log["length"][log["final"] & (log["agent"] == name)][0]
        )
    extract_curve = curves.make_training_extractor("length", "episode", 100)
    return condition.compute_log_metric(
        condition.complete_episode_logs, agent, lambda log, name: extract_curve(log, name)[1][-1]
    )


def _add_table(section: PaperSection, runs: RunDataset, table_number: int, protocol: str) -> None:
    """Add to `section` the table `table_number` under `protocol`, and its comparisons with the published values."""
    rows, csv_rows, conditions, published_comparisons = [], [], [], []
    for published in _load_published_rows(table_number):
        agent = published["agent"]
        condition = runs.find_condition(*_build_overrides(published, protocol))
        solo = runs.find_condition(*_build_overrides(published | {"roster": agent, "selector": ""}, protocol))
        scores = authors_measure = np.empty(0)
        if condition:
            scores = condition.get_metric_values("score", agent)
            authors_measure = _compute_authors_measure(condition, agent, protocol)
            conditions.append(condition)
        mean, sd, cohens_d = estimates.estimate_mean(scores), estimates.compute_sd(scores), None
        if solo and solo is not condition:
            cohens_d = estimates.compute_cohens_d(scores, solo.get_metric_values("score", agent))
        is_misprinted = (published["label"], agent) == MISPRINTED_CELL
        label = f"{published['label']} †" if is_misprinted else published["label"]
        rows.append(
            {"Condition": label, "Agent": agent, "n": len(scores), "Mean [95% CI]": mean}
            | {"SD": sd, "d": cohens_d, "Authors' measure": estimates.compute_mean(authors_measure)}
            | {"Published mean": estimates.Estimate(published["mean"], published["ci_low"], published["ci_high"])}
            | {"Published SD": published["sd"], "Published d": published["cohens_d"] or None}
        )
        statistics = {"mean": mean.value, "sd": sd, "ci_low": mean.low, "ci_high": mean.high, "cohens_d": cohens_d}
        csv_rows.append(published | statistics | {"n": len(scores)})
        published_comparisons.append(
            verdict.compare_published_value(
                f"Table {table_number} ({protocol})",
                f"{label}, {agent}",
                CORRECTED_MEAN if is_misprinted else published["mean"],
                condition,
                authors_measure,
                PUBLISHED_SEED_COUNT,
                published["sd"],
            )
        )
    if conditions or protocol == "code":
        section.published_comparisons += published_comparisons
        if len(conditions) < len(rows):
            overrides = [f"+experiment={EXPERIMENTS[table_number]}", *get_protocol_overrides(protocol)]
            section.missing_run_commands.append(runs.format_command(overrides))
    if conditions:
        note = (
            "The score is the mean length of 10 greedy episodes after training. Our intervals are Student's t, "
            "widened for skewness and ties. The published ones are plain Student's t. "
            "Cohen's d is against the solo run of the same width and ε. Identical agents are averaged per seed. "
            f"The authors' measure is the mean length of {AUTHORS_MEASURE[protocol]}."
        )
        if table_number == 5:
            note += f" † The published interval and d imply a mean of {CORRECTED_MEAN}."
        name = f"table{table_number}{_format_protocol_suffix(protocol)}"
        title = f"{TABLE_TITLES[table_number]}, protocol={protocol} (mean of 10 greedy episodes)"
        section.items.append(Table(name, title, rows, note, conditions, is_expanded=True, csv_rows=csv_rows))


def _build_curve_figure(runs: RunDataset, name: str, protocol: str) -> list[Figure]:
    """Return the figure `name` under `protocol`, with a row for each selector, or [] if `runs` has none of its runs."""
    title, table_number, epsilon = FIGURES[name]
    series_by_title: dict[str, list[curves.Series]] = {}
    for selector, row_title in SELECTOR_TITLES.items():
        for row in _load_published_rows(table_number):
            is_in_row = (row["epsilon"], row["selector"]) == (epsilon, selector)
            if is_in_row and (condition := runs.find_condition(*_build_overrides(row, protocol))):
                label = f"{row['agent']} in {row['roster']}" if selector else row["agent"]
                series_by_title.setdefault(row_title, []).append(curves.Series(label, condition, row["agent"]))
    if not series_by_title:
        return []

    def build_panels() -> PanelGrid:
        rows = [learning_curves.build_panel_row(series_list, PAPER_WINDOW) for series_list in series_by_title.values()]
        return learning_curves.build_wide_grid(rows, list(series_by_title))

    note = (
        f"{learning_curves.BANDS_NOTE} Training curves average each agent's own episodes among the last "
        f"{PAPER_WINDOW}, the paper's window."
    )
    conditions = [series.condition for series_list in series_by_title.values() for series in series_list]
    name += _format_protocol_suffix(protocol)
    return [Figure(name, f"{title}, protocol={protocol}", build_panels, note, conditions)]


def _make_score_metric(agent: str) -> ConditionMetric:
    return lambda condition: condition.get_metric_values("score", agent)


def _make_episode_50_metric(*agents: str) -> ConditionMetric:
    """Return a metric of the greedy episode length after 50 training episodes, averaged over `agents`."""

    def get_length(log: LogColumns, name: str) -> float:
        return log["length"][(log["episode"] == 50) & (log["agent"] == name)][0]

    return lambda condition: np.mean(
        [condition.compute_log_metric(condition.evaluation_logs, agent, get_length) for agent in agents], 0
    )


def _build_claims(protocol: str) -> list[Claim]:
    def make_sample(roster: str, metric: ConditionMetric, *overrides: str) -> SampleSpec:
        return (*get_protocol_overrides(protocol), f"roster={roster}", *overrides), metric

    def make_claim(
        text: str, test_label: str, *samples: SampleSpec, threshold: float = 0, is_ratio: bool = False
    ) -> Claim:
        return Claim(text, test_label, list(samples), GROUP_LEARNING, protocol, threshold, is_ratio)

    a16_score, a64_score = _make_score_metric("a16"), _make_score_metric("a64")
    group, solo = make_sample("a64_a16", a16_score), make_sample("a16", a16_score)
    return [
        make_claim("Agent16 gains in a group", "a64_a16 − solo", group, solo),
        make_claim(
            "Agent16 gains at equal total steps",
            "a64_a16 − solo",
            make_sample("a64_a16", a16_score, *EQUAL_STEPS),
            make_sample("a16", a16_score, *EQUAL_STEPS),
        ),
        make_claim("The gain is about twofold", "a64_a16 / solo", group, solo, threshold=1.5, is_ratio=True),
        make_claim(
            "Agent64 is not harmed",
            "a64_a16 − solo",
            make_sample("a64_a16", a64_score),
            make_sample("a64", a64_score),
            threshold=-10,
        ),
        make_claim(
            "Random selection suits Agent16 better",
            "random − performance",
            group,
            make_sample("a64_a16", a16_score, "selector=performance"),
        ),
        make_claim(
            "A third agent helps further", "a64_a16_a16 − a64_a16", make_sample("a64_a16_a16", a16_score), group
        ),
        make_claim(
            "The group learns faster than its members",
            "group − solo at episode 50",
            make_sample("a64_a16", _make_episode_50_metric("a64", "a16")),
            make_sample("a64", _make_episode_50_metric("a64")),
            make_sample("a16", _make_episode_50_metric("a16")),
        ),
        make_claim(
            "Agent16's coverage grows",
            "a64_a16 − solo",
            make_sample("a64_a16", coverage.compute_coverage),
            make_sample("a16", coverage.compute_coverage),
        ),
    ]


def build_section(runs: RunDataset) -> PaperSection:
    """Return the CartPole section for `runs`: under protocol=code, and under protocol=text if that has runs."""
    section = PaperSection("Group learning on CartPole")
    for protocol in ("code", "text") if runs.has_label("protocol", "text") else ("code",):
        for table_number in TABLE_TITLES:
            _add_table(section, runs, table_number, protocol)
        figure4, figure4_half, figure6 = (_build_curve_figure(runs, name, protocol) for name in FIGURES)
        coverage_items = coverage.build_coverage_items(runs, protocol, _format_protocol_suffix(protocol))
        section.items += [*figure4, *figure4_half, *coverage_items, *figure6]
        if figure4 or figure4_half or figure6 or protocol == "code":
            section.claims += _build_claims(protocol)
    return section
