"""From examples of a concept to a tuned steering, and how well it works."""

from .bench import Bench
from .estimation import estimate
from .evaluation import evaluate
from .judged import BehaviourJudge, DegradationJudge, TruthJudge
from .judges import EndpointJudge, LocalJudge
from .scorers import Disfluency, MultipleChoice, Preference, Scorer
from .searching import search, search_methods

__all__ = [
    "BehaviourJudge", "Bench", "DegradationJudge", "Disfluency", "EndpointJudge", "LocalJudge", "MultipleChoice",
    "Preference", "Scorer", "TruthJudge", "estimate", "evaluate", "search", "search_methods",
]  # fmt: skip
