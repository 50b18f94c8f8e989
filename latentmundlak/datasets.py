"""The bundled data sets, in front of Bambi's."""

from pathlib import Path

import bambi
import pandas as pd

from latentmundlak.errors import ModelError, near_miss
from latentmundlak.support.arguments import require

FOLDER = Path(__file__).with_name("data")


def load_data(dataset: str | None = None, data_home: str | None = None) -> pd.DataFrame | str:
    """A bundled data set by name, or else one of Bambi's, which is downloaded to `data_home`.

    Without a name, a text that lists them all.
    """
    require(isinstance(dataset, str | None), "dataset", "the name of a data set", dataset)
    bundled = {path.stem: path for path in sorted(FOLDER.glob("*.csv"))}
    if dataset in bundled:
        return pd.read_csv(bundled[dataset])
    ours = f"Bundled with latentmundlak: {', '.join(bundled)}."
    if dataset is None:
        return f"{ours}\n\n{bambi.load_data(None, data_home)}"
    try:
        return bambi.load_data(dataset, data_home)
    except ValueError as error:
        raise ModelError(f"{error}\n\n{ours}{near_miss(dataset, bundled)}") from None
