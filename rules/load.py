"""Loads rule files into a rule set, or reports every mistake in them."""

import re
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from decamp.rules.checks import check_rule, rules_in, shadows
from decamp.rules.conditions import Condition, compile_condition
from decamp.rules.documents import Document, Where
from decamp.rules.files import rule_files
from decamp.rules.match import DEFAULT_WAIT, Restore, Rule, RuleSet
from decamp.rules.problems import DocumentError, Problem, RulesError, quote
from decamp.rules.schema import VERSION, RestoreSpec, RuleFile, RuleSpec
from decamp.rules.source import Source

_SETTINGS = ("defaults", "budgets", "retention", "proof")


def load_rules(*paths: Path) -> RuleSet:
    """The rules in these files and folders, then the packs. Raises RulesError."""
    return _Loader().add_paths(paths).rule_set()


def parse_rules(text: str, name: str = "<rules>") -> RuleSet:
    """As `load_rules`, for the text of one file."""
    return _Loader().add_text(text, name).rule_set()


def check_rules(*paths: Path) -> list[Problem]:
    """All errors and warnings, by file and line. Without an error, `load_rules` succeeds."""
    return _Loader().add_paths(paths).problems


@cache
def _pack(name: str) -> tuple[Rule, ...]:
    file = resources.files("decamp.rules") / "packs" / f"{name}.yaml"
    return _Loader().add_text(file.read_text("utf-8"), file.name).own_rules()


class _Loader:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self._rules: list[Rule] = []
        self._packs: list[str] = []
        self._settings: dict[str, Any] = {}
        # Where each name and setting first appeared, as FILE:LINE.
        self._named_at: dict[str, str] = {}
        self._set_at: dict[str, str] = {}

    def add_paths(self, paths: tuple[Path, ...]) -> "_Loader":
        files: list[Path] = []
        for path in paths:
            try:
                files += rule_files(path)
            except DocumentError as error:
                self.problems += error.problems
        for file in dict.fromkeys(files):
            try:
                self._add(Document(Source.read(file)))
            except DocumentError as error:
                self.problems += error.problems
        return self

    def add_text(self, text: str, name: str) -> "_Loader":
        try:
            self._add(Document.parse(text, name))
        except DocumentError as error:
            self.problems += error.problems
        return self

    def own_rules(self) -> tuple[Rule, ...]:
        if errors := [problem for problem in self.problems if problem.severity == "error"]:
            raise RulesError(errors)
        return tuple(self._rules)

    def rule_set(self) -> RuleSet:
        rules, settings = self.own_rules(), RuleFile(**self._settings)
        for name in dict.fromkeys([*self._packs, *(["default"] if settings.defaults else [])]):
            rules += tuple(rule for rule in _pack(name) if rule.name not in self._named_at)
        return RuleSet(rules, settings.budgets, settings.retention, settings.proof)

    def _add(self, document: Document) -> None:
        _refuse_newer_version(document)
        content = document.validate(RuleFile)
        for where, rule in rules_in(document):
            check_rule(document, where, rule)
            self._claim_name(document, (*where, "name"), rule.get("name"))
        if content is not None:
            self._add_settings(document, content)
            self._packs += content.packs
            if not document.problems:
                self._add_rules(document, content)
        self.problems += sorted(set(document.problems))

    def _claim_name(self, document: Document, where: Where, name: object) -> None:
        if not isinstance(name, str):
            return
        if first := self._named_at.get(name):
            document.report(where, f"repeated name {quote(name)}, first at {first}")
        else:
            self._named_at[name] = _place(document, where)

    def _add_settings(self, document: Document, content: RuleFile) -> None:
        for key in content.model_fields_set.intersection(_SETTINGS):
            first = self._set_at.setdefault(key, _place(document, (key,)))
            if self._settings.setdefault(key, getattr(content, key)) != getattr(content, key):
                message = f"{key!r} is set differently at {first}; keep it in one file"
                document.report((key,), message, key=True)

    def _add_rules(self, document: Document, content: RuleFile) -> None:
        for index, rule in enumerate(map(_build_rule, content.rules)):
            if takers := shadows(rule, self._rules):
                names = " or ".join(f"{quote(t.name)} ({self._named_at[t.name]})" for t in takers)
                message = f"{quote(rule.name)} never applies: {names} always matches first"
                where = ("rules", index, "name")
                document.problems.append(document.problem(where, message, severity="warning"))
            self._rules.append(rule)


def _refuse_newer_version(document: Document) -> None:
    """Reject a newer file with only that error, as its other keys may be valid in its version."""
    data = document.data()
    version = str(data.get("version")) if isinstance(data, dict) else ""
    if re.fullmatch("[0-9]{1,9}", version) and int(version) > VERSION:
        message = f"version {version} is newer than this decamp reads ({VERSION}); upgrade decamp"
        raise DocumentError([document.problem(("version",), message)])


def _place(document: Document, where: Where) -> str:
    at = document.problem(where, "", key=True)
    return f"{at.file}:{at.line}"


def _build_rule(spec: RuleSpec) -> Rule:
    return Rule(
        name=spec.name,
        on=spec.on,
        do=spec.do,
        when=_condition(spec.when),
        before=spec.before,
        for_=spec.for_,
        every=spec.every,
        method=spec.method,
        restore=_build_restore(spec.restore),
        while_=_condition(spec.while_),
        call=spec.call,
    )


def _build_restore(spec: RestoreSpec) -> Restore:
    usual_wait = DEFAULT_WAIT if spec.otherwise == "keep_waiting" else 0.0
    return Restore(
        wait=usual_wait if spec.wait is None else spec.wait,
        otherwise=spec.otherwise,
        require=_condition(spec.require),
        prefer=tuple((compile_condition(entry.when), entry.weight) for entry in spec.prefer),
    )


def _condition(text: str | None) -> Condition | None:
    return None if text is None else compile_condition(text)
