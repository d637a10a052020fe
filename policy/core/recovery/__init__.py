"""Recovers the jobs that a lost or damaged journal no longer has."""
