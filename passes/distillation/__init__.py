"""Passes that train the student."""
