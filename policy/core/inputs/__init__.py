"""Handles each kind of message that the core is given."""
