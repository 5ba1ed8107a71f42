"""Derives agent names, which appear in config keys and column names, from a PettingZoo environment's agent ids."""

import re
from collections.abc import Sequence

from grouplearn.settings import TEAM_NAME

MAX_NAME_LENGTH = 40


def convert_agent_ids(agent_ids: Sequence[object]) -> list[str]:
    """Return a unique name for each of `agent_ids`. An id of letters, digits, '_' and '-' is its own name."""
    names = [f"agent_{agent_id}" if str(agent_id).isdigit() else str(agent_id) for agent_id in agent_ids]
    names = [re.sub(r"^-|[^\w-]", "_", name) for name in names]
    if len({TEAM_NAME, "", *names}) == len(names) + 2 and max(map(len, names)) <= MAX_NAME_LENGTH:
        return names
    return [f"{name[: MAX_NAME_LENGTH - 4]}_{index}" for index, name in enumerate(names)]
