"""Runs a model fast: ``steer`` blocks, generation on CUDA graphs, and scoring with shared prefixes."""

from .explanation import explain
from .generation import generate
from .scoring import answer_log_probabilities, last_token_activations
from .steer import steer

__all__ = ["answer_log_probabilities", "explain", "generate", "last_token_activations", "steer"]
