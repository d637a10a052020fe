"""Evaluates the rules, and holds back moves that can wait."""
