"""What one check of the model's specification found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    check: str  # what was looked for
    term: str  # the term, parameter or grouping that it was looked for in
    statistic: float
    measure: str  # what the statistic is
    is_contradicted: bool  # beyond chance, and so much that a reported effect moves
    advice: str  # whole sentences: what is wrong, and the remedy
