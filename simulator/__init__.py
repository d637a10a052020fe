"""Runs the production core in virtual time."""
