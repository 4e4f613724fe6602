"""Scorers: what turns a steered model's answers into grades."""

from .bench import Bench
from .builtin import Disfluency, MultipleChoice, Preference, Scorer
from .judged import BehaviourJudge, DegradationJudge, TruthJudge

__all__ = [
    "BehaviourJudge", "Bench", "DegradationJudge", "Disfluency", "MultipleChoice", "Preference", "Scorer", "TruthJudge",
]  # fmt: skip
