"""The rule language: loading rule files, and matching their rules against facts."""

from decamp.rules.facts import EventFacts, Facts, JobFacts, NodeFacts
from decamp.rules.files import fingerprint
from decamp.rules.load import check_rules, load_rules, parse_rules
from decamp.rules.match import Match, Restore, Rule, RuleSet
from decamp.rules.problems import DocumentError, Problem, RulesError
from decamp.rules.schema import Action, Amount, Budgets, Retention, Webhook, json_schema

__all__ = [
    "Action",
    "Amount",
    "Budgets",
    "DocumentError",
    "EventFacts",
    "Facts",
    "JobFacts",
    "Match",
    "NodeFacts",
    "Problem",
    "Restore",
    "Retention",
    "Rule",
    "RuleSet",
    "RulesError",
    "Webhook",
    "check_rules",
    "fingerprint",
    "json_schema",
    "load_rules",
    "parse_rules",
]
