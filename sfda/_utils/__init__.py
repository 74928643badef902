"""Errors, files, randomness and the like: helpers that are no part of the interface."""
