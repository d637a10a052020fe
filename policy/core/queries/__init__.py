"""Answers questions about the fleet, and changes nothing."""
