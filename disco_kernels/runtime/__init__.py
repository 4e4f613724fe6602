"""Runs a model fast over many sequences."""
