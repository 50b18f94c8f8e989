"""The library's exception and warnings, and the phrases that its messages share."""

import difflib
import os
import warnings
from collections.abc import Iterable
from itertools import islice

import formulae

_OWN_FOLDERS = (os.path.dirname(__file__), os.path.dirname(formulae.__file__))  # formulae calls our visitors


class ModelError(ValueError):
    """A formula, data frame, prior or saved fit that the library refuses."""


class ConvergenceWarning(UserWarning):
    """The sampler's diagnostics say that the draws should not be trusted yet."""


class SpecificationWarning(UserWarning):
    """The data contradicts the model that was written, so much that a reported effect moves."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """A warning that points at the caller's line, however deep in the library it arises."""
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=_OWN_FOLDERS)


def listing(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message."""
    shown = [repr(str(item)) if isinstance(item, str) else str(item) for item in islice(items, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")


def near_miss(name: object, candidates: Iterable[object]) -> str:
    """A sentence that suggests the closest candidate, or nothing."""
    by_folded = {str(candidate).casefold(): candidate for candidate in candidates}
    close = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""
