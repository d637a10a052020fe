"""Finds, reads and runs the files of rule tests."""

from dataclasses import dataclass, field
from pathlib import Path

from decamp.rules import DocumentError, Problem, RuleSet, load_rules
from decamp.rules.documents import Document
from decamp.rules.source import Source
from decamp.simulator.ruletests import checks
from decamp.simulator.ruletests.play import Play, Result
from decamp.simulator.ruletests.schema import Suite

_SUFFIXES = (".test.yaml", ".test.yml")


@dataclass(slots=True)
class Report:
    problems: list[Problem] = field(default_factory=list)
    """Mistakes in test files or their rules. No test of such a file is run."""
    results: list[Result] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.problems or any(result.failures for result in self.results))


def run_tests(*paths: Path) -> Report:
    """Run these test files, and every `*.test.yaml` in or below these folders."""
    report = Report()
    files: list[Path] = []
    for path in paths:
        files += (found := _files(path))
        if not found:
            report.problems.append(Problem(str(path), 1, 1, "the folder has no *.test.yaml file"))
    for file in dict.fromkeys(files):
        try:
            document, suite, rules = _read(file)
        except DocumentError as error:
            report.problems += [each for each in error.problems if each not in report.problems]
            continue
        for index, test in enumerate(suite.tests):
            report.results.append(Play(suite, test, rules).run(document, ("tests", index)))
    return report


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(
        each
        for each in path.rglob("*")
        if each.name.endswith(_SUFFIXES)
        and not any(part.startswith(".") for part in each.relative_to(path).parts)
    )


def _read(file: Path) -> tuple[Document, Suite, RuleSet]:
    document = Document(Source.read(file))
    if _holds_rules(document.data()):
        message = "this is a rule file; give a file of tests, which names it under 'rules'"
        raise DocumentError([document.problem(("rules",), message, key=True)])
    suite = document.read(Suite)
    paths = [file.parent / each for each in suite.rules]
    if missing := [index for index, path in enumerate(paths) if not path.exists()]:
        raise DocumentError(
            document.problem(("rules", index), f"there is no file or folder {str(paths[index])!r}")
            for index in missing
        )
    rules = load_rules(*paths)
    if problems := {document.problem(*mistake) for mistake in checks.mistakes(suite, rules)}:
        raise DocumentError(sorted(problems))
    return document, suite, rules


def _holds_rules(data: object) -> bool:
    rules = data.get("rules") if isinstance(data, dict) and "tests" not in data else None
    return isinstance(rules, list) and any(isinstance(each, dict) for each in rules)
