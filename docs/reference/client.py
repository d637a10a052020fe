"""The Python client's methods and exceptions."""

import inspect

from tables import table

import decamp


def lines(part: str) -> list[str]:
    if part == "exceptions":
        public = [getattr(decamp, name) for name in decamp.__all__]
        errors = [each for each in public if isinstance(each, type) and issubclass(each, Exception)]
        return table(("Exception", "Meaning"), ((f"`{it.__name__}`", it.__doc__) for it in errors))
    rows = [
        (f"`{name}({_parameters(method)})`", _result(method), inspect.getdoc(method))
        for name, method in vars(decamp.AsyncFleet).items()
        if not name.startswith("_")
    ]
    return table(("Method", "Returns", "Does"), rows)


def _parameters(method) -> str:
    _, *parameters = inspect.signature(method).parameters.values()
    marks = {inspect.Parameter.KEYWORD_ONLY: "{}=", inspect.Parameter.VAR_KEYWORD: "**{}"}
    return ", ".join(marks.get(each.kind, "{}").format(each.name) for each in parameters)


def _result(method) -> str:
    kind = inspect.signature(method).return_annotation
    items = getattr(kind, "__args__", None)
    many = "a list" if kind.__name__ == "list" else "an iterator"
    return f"{many} of `{items[0].__name__}`" if items else f"`{kind.__name__}`"
