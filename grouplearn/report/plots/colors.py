"""Colorblind-safe colors for figures, from the palettes of Okabe and Ito and of Paul Tol."""

import itertools
from collections.abc import Iterable

AGENT_COLORS = {
    "a64": "#0072B2",
    "a32": "#009E73",
    "a16": "#D55E00",
    "team": "#E69F00",
    "mario": "#D55E00",
    "luigi": "#009E73",
}
"""The colors of the papers' agents, by agent name."""
# CS-DQN's baselines have one color on every task, and its widened controls have another.
AGENT_COLORS |= dict.fromkeys(("a24", "a49"), AGENT_COLORS["a64"])
AGENT_COLORS |= dict.fromkeys(("a35", "a117", "a133", "a153"), "#777777")
FALLBACK_AGENT_COLORS = ["#CC79A7", "#56B4E9", "#882255", "#999933", "#000000", "#44AA99"]

LABEL_COLORS = [
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#332288",
    "#56B4E9",
    "#882255",
    "#999933",
    "#000000",
]
"""The color cycle of figures that compare conditions with their baselines."""
BASELINE_COLOR = "#555555"


def assign_agent_colors(agent_names: Iterable[str]) -> dict[str, str]:
    """Return `AGENT_COLORS`, extended with a fallback color for each other name in `agent_names`."""
    other_names = sorted(set(agent_names) - AGENT_COLORS.keys())
    return AGENT_COLORS | dict(zip(other_names, itertools.cycle(FALLBACK_AGENT_COLORS)))
