"""The search for heads and strengths: its procedures, its trials and its journal."""
