"""``make gpu``: checks and times everything on one card, in order of value. See docs/gpu-run.md."""
