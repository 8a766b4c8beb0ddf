"""Converts a schema of any draft, or of OpenAPI 3.0, to a draft 2020-12 schema that always compiles.

Keywords are recognized by the type of their value, because generators mix drafts and declare the wrong one. A malformed
keyword is ignored, and that must only make the schema more permissive: see `_relax_schema`.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from math import isfinite
from typing import Any
from urllib.parse import quote

from finish_guard.validation.schemas import patterns
from finish_guard.validation.schemas.formats import FORMAT_CHECKS
from finish_guard.validation.schemas.references import ReferenceResolver, SchemaPath

_Node = dict[str, Any]

_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_OLD_DRAFT = re.compile(r"draft-0[3-7]")
_METASCHEMA = re.compile(
    r"(http://json-schema\.org/draft-0[467]|https://json-schema\.org/draft/20(19-09|20-12))/schema#?"
)
_MAX_DEPTH = 40  # Deeper subschemas move to $defs, because Python and the validator both limit nesting.


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


# Keywords that are copied unchanged if their value satisfies the predicate.
_SIMPLE_KEYWORDS: dict[str, Callable[[Any], bool]] = {
    "const": lambda _: True,
    "format": lambda _: True,
    "enum": lambda value: isinstance(value, list),
    "uniqueItems": lambda value: isinstance(value, bool),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **{bound + unit: _is_count for bound in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")},
}
_SUBSCHEMA_KEYWORDS = {"additionalProperties", "contains", "else", "if", "items", "not", "propertyNames", "then"}
_SUBSCHEMA_KEYWORDS |= {"unevaluatedItems", "unevaluatedProperties"}
_SUBSCHEMA_LIST_KEYWORDS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_DEPENDENCIES = {"dependencies", "dependentRequired", "dependentSchemas"}
# All other keywords, such as `description`, are annotations.
_ASSERTION_KEYWORDS = {*_SIMPLE_KEYWORDS, *_SUBSCHEMA_KEYWORDS, *_SUBSCHEMA_LIST_KEYWORDS, *_DEPENDENCIES, *_REFERENCES}
_ASSERTION_KEYWORDS |= {"pattern", "patternProperties", "properties", "required", "type"}


class NormalizedSchema:
    def __init__(self, source: Any, flavor: patterns.RegexFlavor) -> None:
        self.ignored_keywords: set[str] = set()
        self._source = source
        self._flavor = flavor
        self._ignores_ref_siblings = isinstance(source, dict) and bool(_OLD_DRAFT.search(str(source.get("$schema"))))
        self._nodes: list[tuple[SchemaPath, _Node]] = []
        self._ignored_paths: list[SchemaPath] = []  # The paths of the ignored keywords.
        self._referrers: dict[SchemaPath, list[SchemaPath]] = {}
        self._definition_names: dict[SchemaPath, str] = {(): "0"}
        self._pending: list[tuple[SchemaPath, Any]] = [((), source)]
        definitions = {}
        while self._pending:
            path, node = self._pending.pop()
            self._base_depth = len(path)
            definitions[self._definition_names[path]] = self._normalize_subschema(node, path)
        self._relax_schema()
        self.schema: _Node = {"$ref": "#/$defs/0", "$defs": definitions}

    def get_source_pointer(self, schema_path: Sequence[str | int]) -> str:
        """Maps a path in the normalized schema to a percent-encoded pointer into the client's schema."""
        origins = {id(node): path for path, node in self._nodes}
        node: Any = self.schema
        path: SchemaPath = ()
        for key in schema_path:
            try:
                node = node[int(key) if isinstance(node, list) else str(key)]
            except LookupError, TypeError, ValueError:
                return ""  # The path is in a metaschema.
            path = origins.get(id(node), (*path, str(key)))
        return "#/" + "/".join(quote(segment, safe="$") for segment in path)[:200]

    @cached_property
    def _references(self) -> ReferenceResolver:
        return ReferenceResolver(self._source, self._ignores_ref_siblings)

    def _normalize_subschema(self, source: Any, path: SchemaPath) -> _Node | bool:
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict):
            self._ignore_keyword("subschema", path)
            return True
        if len(path) - self._base_depth > _MAX_DEPTH:
            return self._create_reference(path, source, path)
        node: _Node = {}
        self._nodes.append((path, node))
        is_ref_only = self._ignores_ref_siblings and isinstance(source.get("$ref"), str)
        for keyword, (source_keyword, value) in _upgrade_keywords(
            {"$ref": source["$ref"]} if is_ref_only else source
        ).items():
            if not self._add_keyword(node, keyword, value, (*path, source_keyword)):
                self._ignore_keyword(source_keyword, (*path, source_keyword))
        return {"if": {"type": "null"}, "else": node} if source.get("nullable") is True else node

    def _add_keyword(self, node: _Node, keyword: str, value: Any, path: SchemaPath) -> bool:
        """Returns False if `value` is malformed."""
        match keyword, value:
            case _ if keyword in _SIMPLE_KEYWORDS and _SIMPLE_KEYWORDS[keyword](value):
                node[keyword] = value
            case "type", str() | [_, *_]:
                return _add_type(node, [value] if isinstance(value, str) else value)
            case "required", _ if _is_string_list(value):
                node[keyword] = list(dict.fromkeys(value))
            case "pattern", str() if (pattern := patterns.translate_pattern(value, self._flavor)) is not None:
                node[keyword] = pattern
            case _, str() if keyword in _REFERENCES:
                return self._add_reference(node, value, path)
            case _:
                return self._add_applicator(node, keyword, value, path)
        return True

    def _add_applicator(self, node: _Node, keyword: str, value: Any, path: SchemaPath) -> bool:
        """Adds a keyword whose value contains subschemas. Returns False if `value` is malformed."""
        match keyword, value:
            case "properties", dict():
                node[keyword] = {name: self._normalize_subschema(child, (*path, name)) for name, child in value.items()}
            case "patternProperties", dict():
                return self._add_pattern_properties(node, value, path)
            case _, dict() | bool() if keyword in _SUBSCHEMA_KEYWORDS:
                node[keyword] = self._normalize_subschema(value, path)
            case _, [_, *_] if keyword in _SUBSCHEMA_LIST_KEYWORDS:
                subschemas = [
                    self._normalize_subschema(child, (*path, str(index))) for index, child in enumerate(value)
                ]
                node[keyword] = subschemas + node.get(keyword, [])
            case _, dict() if keyword in _DEPENDENCIES:
                for name, child in value.items():
                    subschema = self._normalize_subschema(
                        {"required": child} if isinstance(child, list) else child, (*path, name)
                    )
                    _add_constraint(node, {"dependentSchemas": {name: subschema}})
            case _:
                return False
        return True

    def _add_pattern_properties(self, node: _Node, source: _Node, path: SchemaPath) -> bool:
        translated = node["patternProperties"] = {}
        is_complete = True
        for name, child in source.items():
            if (pattern := patterns.translate_pattern(name, self._flavor)) is None:
                is_complete = False
                continue
            while pattern in translated:
                # Two source patterns have the same translation.
                pattern += "(?:)"
            translated[pattern] = self._normalize_subschema(child, (*path, name))
        return is_complete

    def _add_reference(self, node: _Node, reference: str, path: SchemaPath) -> bool:
        target = self._references.resolve_reference(reference, path, dynamic=path[-1] != "$ref")
        if target is not None:
            _add_constraint(node, self._create_reference(target, self._references.get_node(target), path))
        elif _METASCHEMA.fullmatch(reference):
            # The validator has the metaschemas built in.
            _add_constraint(node, {"$ref": reference})
        else:
            return False
        return True

    def _create_reference(self, target: SchemaPath, source: Any, referrer: SchemaPath) -> _Node:
        if target not in self._definition_names:
            self._definition_names[target] = str(len(self._definition_names))
            self._pending.append((target, source))
        self._referrers.setdefault(target, []).append(referrer)
        return {"$ref": f"#/$defs/{self._definition_names[target]}"}

    def _ignore_keyword(self, keyword: str, path: SchemaPath) -> None:
        self.ignored_keywords.add(keyword)
        self._ignored_paths.append(path)

    def _relax_schema(self) -> None:
        """A subschema with an ignored keyword is too permissive, so keywords such as `not` would reject valid
        documents.
        """
        permissive = set[SchemaPath]()
        pending = list(self._ignored_paths)
        while pending:
            path = pending.pop()
            if path not in permissive:
                permissive.add(path)
                pending += (path[:-1], *self._referrers.get(path, ()))
        ignored_paths = set(self._ignored_paths)
        for path, node in self._nodes:
            if path in permissive:
                _relax_node(
                    node,
                    permissive={keyword for keyword in _ASSERTION_KEYWORDS if (*path, keyword) in permissive},
                    ignored={keyword for keyword in _ASSERTION_KEYWORDS if (*path, keyword) in ignored_paths},
                )


def _relax_node(node: _Node, permissive: set[str], ignored: set[str]) -> None:
    if "not" in permissive:
        node.pop("not", None)
    if "oneOf" in permissive and "oneOf" in node:
        _add_constraint(node, {"anyOf": node.pop("oneOf")})
    if "if" in permissive and "if" in node:
        _add_constraint(node, {"anyOf": [{"allOf": [node.pop("if"), node.pop("then", True)]}, node.pop("else", True)]})
    if "contains" in permissive:
        node.pop("maxContains", None)
    # These keywords apply to what other keywords did not evaluate, which is now unknown.
    if ignored & {"properties", "patternProperties"}:
        node.pop("additionalProperties", None)
    if "prefixItems" in ignored:
        node.pop("items", None)
    if permissive & {*_REFERENCES, *_DEPENDENCIES, "allOf", "anyOf", "oneOf", "if", "then", "else"} or ignored:
        node.pop("unevaluatedProperties", None)
        node.pop("unevaluatedItems", None)


def _add_constraint(node: _Node, constraint: _Node) -> None:
    """Adds `constraint` to `node` without overwriting an existing keyword."""
    if node.keys().isdisjoint(constraint):
        node |= constraint
    else:
        node.setdefault("allOf", []).append(constraint)


def _upgrade_keywords(source: _Node) -> dict[str, tuple[str, Any]]:
    """Maps each assertion keyword's draft 2020-12 name to its source name and its value."""
    # Serializers write null for a keyword that is not set.
    keywords = {
        key: (key, value)
        for key, value in source.items()
        if key in _ASSERTION_KEYWORDS and (value is not None or key == "const")
    }
    if str(source.get("format")) not in FORMAT_CHECKS:  # Any other format is an annotation.
        keywords.pop("format", None)
    if isinstance(source.get("items"), list):
        prefix_items = keywords.pop("items")
        if source["items"]:
            keywords["prefixItems"] = prefix_items
        if source.get("additionalItems") is not None:
            keywords["items"] = ("additionalItems", source["additionalItems"])
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(source.get(flag), bool) and keywords.pop(flag)[1] and bound in keywords:
            keywords[flag] = keywords.pop(bound)
    return keywords


def _add_type(node: _Node, types: list[Any]) -> bool:
    names = [str(name).lower() for name in types]
    if not all(name in _TYPES for name in names):
        return False
    node["type"] = list(dict.fromkeys(names))
    return True
