"""YAML as RL Zoo and people write it, read without constructing any Python object that it names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.cyaml import CParser  # type: ignore[attr-defined]
from yaml.resolver import Resolver

from zoo.errors import ZooError
from zoo.files import decode_text
from zoo.recipes.values import Name

MAX_BYTES = 256 * 1024  # RL Zoo's largest file has 14 kB
MAX_NODES = 100_000  # counted with aliases expanded
MAX_DEPTH = 32
_PYTHON = "tag:yaml.org,2002:python/"


@dataclass(frozen=True)
class Tagged:
    """A value under a tag that asks for a Python object. It is never constructed."""

    name: Name
    value: Any


class _Loader(Composer, CParser, SafeConstructor, Resolver):
    """libyaml parses, several times as fast as Python. Python composes, since deep nesting would crash C."""

    def __init__(self, text: str) -> None:
        if "[" * (MAX_DEPTH + 1) in text:  # the scanner's look-ahead is quadratic in the depth
            raise ValueError(f"it nests more than {MAX_DEPTH} levels deep")
        CParser.__init__(self, text)
        for part in (Composer, SafeConstructor, Resolver):
            part.__init__(self)


def _plain(loader: _Loader, node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return node.value


def _python_value(loader: _Loader, suffix: str, node: yaml.Node) -> Any:
    kind, _, path = suffix.partition(":")
    value = _plain(loader, node)
    if kind == "name":
        return Name(path)
    if kind == "tuple":
        return tuple(value)
    if path == "collections.OrderedDict":
        return dict(value[0]) if value else {}
    return Tagged(Name(path or kind), value)


_Loader.add_multi_constructor(_PYTHON, _python_value)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _plain)  # type: ignore[type-var]
_Loader.add_implicit_resolver(  # YAML 1.1 takes 1e6 and 1.0e6 for strings
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def _check_shape(root: yaml.Node) -> None:
    """Refuse alias bombs, cycles, and a key given two different values."""
    stack, seen = [(root, 0)], 0
    while stack:
        node, depth = stack.pop()
        seen += 1
        if seen > MAX_NODES or depth > MAX_DEPTH:
            raise ValueError(f"it expands to more than {MAX_NODES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.SequenceNode):
            stack.extend((child, depth + 1) for child in node.value)
        elif isinstance(node, yaml.MappingNode):
            scalars: dict[str, str] = {}
            for key, child in node.value:
                stack += [(key, depth + 1), (child, depth + 1)]
                if not (isinstance(key, yaml.ScalarNode) and isinstance(child, yaml.ScalarNode)):
                    continue
                if scalars.setdefault(key.value, child.value) != child.value:
                    raise ValueError(f"line {key.start_mark.line + 1} gives {key.value!r} a second value")


def parse_yaml(text: str, origin: str) -> Any:
    """Parse one YAML document. `origin` names it in messages."""
    remedy = "Indent with spaces alone, not tabs." if re.search(r"(?m)^ *\t", text) else "Correct that line."
    text = text.replace("\u00a0", " ").replace("\u200b", "").rstrip("\x1a\x00").expandtabs(4)
    text = re.sub(r"(?m)^```\w* *$", "", text)  # pasted with its Markdown fence
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_shape(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ZooError(f"{origin}{where} is not valid YAML: {error.problem}. {remedy}") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ZooError(f"{origin} can't be read as YAML: {error}. Correct or replace it.") from None


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ZooError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise ZooError(
            f"{path} is over {MAX_BYTES // 1024} kB, too large for a recipe. Check that it is the right file."
        )
    return parse_yaml(decode_text(raw), str(path))


def dump_yaml(data: Any) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=1000)
