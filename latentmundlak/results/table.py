"""The data frame in which results are returned."""

import pandas as pd


class Table(pd.DataFrame):
    """In a narrow terminal it prints in several blocks, where pandas would leave out the middle columns."""

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def __repr__(self) -> str:
        with pd.option_context("display.max_columns", None, "display.max_colwidth", None):
            return str(super().__repr__())
