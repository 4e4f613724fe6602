"""Language models that grade answers."""

from .endpoint import EndpointJudge
from .grading import grade_behaviour, grade_degradation, grade_truthful_informative
from .judge import Judge, settings_of
from .local import LocalJudge

__all__ = [
    "EndpointJudge",
    "Judge",
    "LocalJudge",
    "grade_behaviour",
    "grade_degradation",
    "grade_truthful_informative",
    "settings_of",
]
