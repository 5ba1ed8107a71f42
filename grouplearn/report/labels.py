"""Display labels for settings and table headings, suitable for a paper."""

from collections.abc import Sequence

from grouplearn.config.agent_overrides import get_agent_name
from grouplearn.store.condition_names import format_override, format_value
from grouplearn.store.load_warnings import format_name_list

# For each key: its display name, and a template for a label with a value, or None for "NAME VALUE".
# These labels name the conditions in the report's CSV files, so changing one changes those files' values.
SETTING_LABELS = {
    "selector": ("selector", "{} selector"),
    "sharing": ("sharing rule", "{} memory"),
    "epsilon": ("ε schedule", "{} ε"),
    "algorithm": ("algorithm", "{}"),
    "network": ("network", "{} network"),
    "callback": ("callback", "{} callback"),
    "mixer": ("mixer", "{} mixer"),
    "communication": ("communication", "{} messages"),
    "parameter_sharing": ("parameter sharing", None),
    "sharing_groups": ("sharing groups", None),
    "dataset": ("dataset", "offline on {}"),
    "decision": ("decision rule", "{} rule"),
    "roster": ("roster", "{}"),
    "roster.widths": ("widths", None),
    "epsilon.floor": ("lowest ε", None),
    "learner.lr": ("learning rate", None),
    "learner.gamma": ("discount", None),
    "learner.batch_size": ("batch size", None),
    "learner.loss": ("loss", "{} loss"),
    "learner.optimizer": ("optimiser", "{}"),
    "learner.n_step": ("length of returns", "{}-step returns"),
    "learner.updates_per_step": ("updates per step", "updates ×{}"),
    "learner.target_every": ("target period", None),
    "learner.double": ("double Q-learning", None),
    "learner.dueling": ("dueling", None),
    "replay.capacity": ("memory size", None),
    "replay.warmup": ("warm-up", None),
    "replay.prioritized": ("prioritised replay", None),
    "train.episodes": ("budget", "{} episodes"),
    "train.max_steps": ("budget", "{} steps"),
    "train.max_updates": ("budget", "{} updates"),
    "weights": ("starting weights", None),
    "frozen": ("freezing", None),
}
ABSENT_COMPONENT_LABELS = {"callback": "no callback", "mixer": "no mixer", "communication": "no messages"}
# The HTML page expands these headings. The table files keep the short forms, because programs read them.
HEADING_LABELS = {
    "n": "Seeds",
    "Baseline n": "Baseline's seeds",
    "d": "Effect size (d)",
    "Published d": "Published effect size",
    "IQM": "Interquartile mean",
    "AUC": "Normalized AUC",
    "P(better)": "Probability of improvement",
    "Mean Δ": "Mean bias",
    "IQM of Δ": "Interquartile mean bias",
    "Median Δ": "Median bias",
    "IQR of Δ": "Interquartile range",
    "Share above 0": "Fraction above 0",
}


def _split_agent_prefix(key: str) -> tuple[str, str]:
    """Return ("NAME's ", KEY) if `key` is agents.NAME.KEY, and otherwise ("", `key`)."""
    agent = get_agent_name(key)
    return (f"{agent}'s ", key.removeprefix(f"agents.{agent}.")) if agent else ("", key)


def format_setting_name(key: str) -> str:
    """Return the display name of the setting `key`, such as "learning rate", or `key` itself if it has none."""
    agent_prefix, base_key = _split_agent_prefix(key)
    return agent_prefix + SETTING_LABELS[base_key][0] if base_key in SETTING_LABELS else key


def format_label(key: str, value: object) -> str:
    """Return the label of the setting `key` with `value`, such as "3-step returns", or else "KEY=VALUE"."""
    agent_prefix, base_key = _split_agent_prefix(key)
    if (key, value) == ("dataset", None):
        return "online"
    if key in ABSENT_COMPONENT_LABELS and value == "none":
        return ABSENT_COMPONENT_LABELS[key]
    if base_key not in SETTING_LABELS or value is None:
        return format_override(key, value)
    if (base_key, value) == ("sharing", "class_specific"):
        return "class-specific team"
    name, template = SETTING_LABELS[base_key]
    if isinstance(value, bool):
        label = name if value else f"no {name}"
        return f"{label} for {get_agent_name(key)}" if agent_prefix else label
    value_text = f"{value:,}" if isinstance(value, int) else format_value(value)
    return agent_prefix + (template.format(value_text) if template else f"{name} {value_text}")


def format_heading(heading: str) -> str:
    """Return the HTML page's label for the column `heading`, which may be a setting's key."""
    if heading in HEADING_LABELS:
        return HEADING_LABELS[heading]
    if heading.startswith("train.") and heading in SETTING_LABELS:
        return f"Budget in {heading.removeprefix('train.').removeprefix('max_')}"
    name = format_setting_name(heading)
    return capitalize_first_letter(name) if heading in SETTING_LABELS else name


def capitalize_first_letter(text: str) -> str:
    """Capitalize the first letter of `text` if it is ASCII, so that ε stays. Never pass a key or a user's name."""
    return text[0].upper() + text[1:] if text[0].isascii() else text


def format_list(items: Sequence[str], max_count: int = 8) -> str:
    """Format `items` as "a, b and c". If there are over `max_count`, the last entry is "N more"."""
    if len(items) > max_count:
        items = [*items[: max_count - 1], f"{len(items) - max_count + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def build_list_warning(prefix: str, entries: list[str]) -> list[str]:
    """Return one warning that lists `entries` after `prefix`, or no warning if `entries` is empty."""
    return [f"{prefix}: {format_name_list(entries, separator='; ')}."] if entries else []


def format_range(values: Sequence[int]) -> str:
    """Format the range of `values` as "MIN to MAX", or as one number if all are equal."""
    return f"{min(values):,}" if min(values) == max(values) else f"{min(values):,} to {max(values):,}"
