"""Every reason code that the source can give."""

import ast
import re
from typing import get_args

from decamp.events.unsupported import UnsupportedFeature
from support.manual import ROOT

_PARTS = ("app", "events", "executors", "policy")
_CODE = re.compile(r"[a-z]+(_[a-z0-9]+)*")
_COMPOSED = {
    "f'bad_{step}'": ("bad_cwd", "bad_log", "bad_program"),
    "f'no_{feature}'": ("no_bridge", "no_runc", "no_save_and_exit"),
    "f'{verb}_failed'": ("dump_failed", "restore_failed"),
}
"""A new way to compose one fails with a KeyError until it is listed here."""


def reason_codes():
    codes = {"unavailable", *get_args(UnsupportedFeature)}
    for path in (path for part in _PARTS for path in (ROOT / part).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "fleet.record":
                node.keywords.clear()  # A decision's own codes are in docs/messages.md.
            for expression in _gives_a_code(node):
                codes.update(_values(expression))
    return {code for code in codes if _CODE.fullmatch(code)}


def _gives_a_code(node):
    match node:
        case ast.Call(ast.Name("Failed" | "ImageError" | "_busy"), [first, *_]):
            yield first
        case ast.Call(ast.Name("_require"), [_, second, *_]):
            yield second
        case ast.keyword("code", value) | ast.Assign([ast.Name("code" | "NOMINATED")], value):
            yield value
        case ast.FunctionDef("closed"):
            pairs = (each for each in ast.walk(node) if isinstance(each, ast.Return))
            yield from (it.value.elts[0] for it in pairs if isinstance(it.value, ast.Tuple))


def _values(expression):
    match expression:
        case ast.Constant(str(code)):
            return [code]
        case ast.IfExp(_, either, other):
            return [*_values(either), *_values(other)]
        case ast.JoinedStr():
            return _COMPOSED[ast.unparse(expression)]
    return []
