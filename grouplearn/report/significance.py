"""The p-value cells of tables, notes that name their tests, and warnings where two tables disagree on significance."""

from collections import defaultdict

from grouplearn.report import labels
from grouplearn.report.model import FAMILY_SIZE_COLUMN, PAIRED_COLUMN, TEST_NAME_COLUMN, WELCH_COLUMN, Row, Table
from grouplearn.report.stats import estimates
from grouplearn.report.stats.intervals import ALPHA
from grouplearn.report.table_formats import format_estimate
from grouplearn.store.load_warnings import format_name_list
from grouplearn.utils.formatting import format_count


def make_test_cells(
    test: estimates.HypothesisTest, corrected_p: float | None, family_size: int, include_uncorrected_p: bool = True
) -> Row:
    """Return the p-value cells of `test`, whose p is `corrected_p` after Holm's correction over `family_size` tests.

    Without `include_uncorrected_p`, the test's uncorrected p is omitted.
    """
    cells: Row = {WELCH_COLUMN: test.welch_p_value}
    if test.paired_p_value is not None:
        cells[PAIRED_COLUMN] = test.paired_p_value
    if include_uncorrected_p:
        cells["p"] = test.p_value
    return cells | {"p (Holm)": corrected_p, TEST_NAME_COLUMN: test.name or None, FAMILY_SIZE_COLUMN: family_size}


def describe_tests(table: Table) -> str:
    """Return the sentences that name the test behind each p-value of `table`, or "" if it has none."""
    rows = [row for row in table.rows if row.get(TEST_NAME_COLUMN)]
    if not rows:
        return ""
    test_names = labels.format_list(list(dict.fromkeys(row[TEST_NAME_COLUMN] for row in rows)))
    if {row[TEST_NAME_COLUMN] for row in rows} == {estimates.PAIRED_TEST, estimates.WIDENED_TEST}:
        test_names = f"{estimates.PAIRED_TEST} within runs, and the {estimates.WIDENED_TEST} between conditions"
    family_sizes = " or ".join(map(str, sorted({row[FAMILY_SIZE_COLUMN] for row in rows})))
    family = "1 test" if family_sizes == "1" else f"{family_sizes} tests"
    subject = "p, p (Holm)" if any("p" in row for row in rows) else "p (Holm)"
    text = f"The test behind {subject} and the matching interval is the {test_names}."
    text += f" Holm's correction is over {family}."
    reference_notes = [
        f" {heading} is the standard {name}, uncorrected, and decides no verdict."
        for heading, name in ((WELCH_COLUMN, "Welch t-test"), (PAIRED_COLUMN, "paired t-test"))
        if any(row.get(heading) is not None for row in rows)
    ]
    if reference_notes:
        text += " The widening allows for skewness and for ties at a bound." + "".join(reference_notes)
    return text


def explain_disagreements(tables: list[Table]) -> None:
    """Add a warning to each of `tables` that has a comparison whose significance differs in another table."""
    occurrences = defaultdict(list)
    for table in tables:
        for row in table.rows:
            unwidened_p = row.get(WELCH_COLUMN) if row.get(PAIRED_COLUMN) is None else row[PAIRED_COLUMN]
            if unwidened_p is not None and row["p (Holm)"] is not None:
                # The estimate and the unwidened p depend only on the samples and the null hypothesis, so
                # together they identify a comparison.
                occurrences[_get_estimate(row).value, unwidened_p].append((table, row))
    explanations: dict[str, list[str]] = defaultdict(list)
    for entries in occurrences.values():
        for table, row in entries:
            explanations[table.name] += [
                _explain_disagreement(row, other_table, other_row)
                for other_table, other_row in entries
                if (row["p (Holm)"] < ALPHA) != (other_row["p (Holm)"] < ALPHA)
            ]
    for table in tables:
        if table_explanations := explanations[table.name]:
            table.warnings.append(
                f"Tables differ on the same runs: {format_name_list(table_explanations, separator='; ')}."
            )


def _get_estimate(row: Row) -> estimates.Estimate:
    estimate: estimates.Estimate = row.get("Difference") or row["Estimate"]
    return estimate


def _explain_disagreement(row: Row, other_table: Table, other_row: Row) -> str:
    """Return a clause that says why `row` and `other_row` of `other_table` differ in significance."""
    label = row.get("Claim") or row.get("Condition")
    subject = f"“{label}”" if label else f"the difference of {format_estimate(_get_estimate(row))}"
    outcome = "is significant here but not" if row["p (Holm)"] < ALPHA else "is not significant here but is"
    text = (
        f"{subject} {outcome} in “{other_table.title}”, where Holm's correction is over "
        f"{format_count(other_row[FAMILY_SIZE_COLUMN], 'test')} (here {row[FAMILY_SIZE_COLUMN]})"
    )
    if row[TEST_NAME_COLUMN] != other_row[TEST_NAME_COLUMN]:
        text += f" and the test is the {other_row[TEST_NAME_COLUMN]}"
    return text
