"""The results that the papers published, as CSV files. README.md in this directory cites their sources."""

from pathlib import Path

import pandas as pd


def load_published_results(name: str) -> pd.DataFrame:
    """Return the published results in the CSV file `name`: "cartpole", "mario" or "cs_dqn"."""
    return pd.read_csv(Path(__file__).with_name(f"{name}.csv"), encoding="utf-8")
