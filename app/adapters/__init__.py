"""Adapters that let a framework save itself. See docs/frameworks.md.

The executor copies this package to each job, whose Python may be 3.9 and need not have decamp. So
it uses only the standard library, the job's frameworks and relative imports.
"""

from .loops import resumable

__all__ = ["resumable"]
