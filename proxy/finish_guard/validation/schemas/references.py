"""Resolves references within one schema document. External references are never resolved.

Generators put unescaped names such as `Page[Item]` in references, so a reference need not be a valid URI.
"""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

SchemaPath = tuple[str, ...]

_DATA_KEYWORDS = frozenset({"const", "default", "enum", "example", "examples"})
_MAP_KEYWORDS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)


class ReferenceResolver:
    def __init__(self, root: Any, ignores_ref_siblings: bool) -> None:
        self._root = root
        self._ignores_ref_siblings = ignores_ref_siblings
        # The base URI of the root, and of each subschema that has an ID.
        self._uris: dict[SchemaPath, str] = {(): ""}
        self._anchors: dict[tuple[SchemaPath, str], SchemaPath] = {}
        self._dynamic_anchors: dict[
            str, list[SchemaPath]
        ] = {}  # $recursiveAnchor counts as a dynamic anchor with no name
        self._index_schema()
        self._resources = {uri: path for path, uri in reversed(self._uris.items())}

    def get_node(self, path: SchemaPath) -> Any:
        node = self._root
        for segment in path:
            node = node[int(segment)] if isinstance(node, list) else node[segment]
        return node

    def resolve_reference(self, reference: str, origin: SchemaPath, dynamic: bool) -> SchemaPath | None:
        uri, _, fragment = reference.partition("#")
        resource: SchemaPath | None = self._find_resource(origin)
        if uri:
            resource = self._resources.get(self._resolve_uri(uri, origin))
        if resource is None:
            return None
        if fragment.startswith("/"):
            # Some generators give a subschema an ID, but still write pointers relative to the root.
            return self._resolve_pointer(fragment, [resource] if uri else [resource, ()])
        target = self._anchors.get((resource, unquote(fragment))) if fragment else resource
        candidates = self._dynamic_anchors.get(fragment, []) if dynamic else []
        if target in candidates and len(candidates) > 1:
            # The outermost anchor applies. Unless it is in the root resource, that depends on the evaluation path.
            return next((path for path in candidates if not self._find_resource(path)), None)
        return target

    def _resolve_pointer(self, pointer: str, starts: list[SchemaPath]) -> SchemaPath | None:
        for start in starts:
            for variant in (unquote(pointer), pointer):
                path = (*start, *(segment.replace("~1", "/").replace("~0", "~") for segment in variant.split("/")[1:]))
                with suppress(LookupError, TypeError, ValueError):
                    self.get_node(path)
                    return path
        return None

    def _find_resource(self, path: SchemaPath) -> SchemaPath:
        while path not in self._uris:
            path = path[:-1]
        return path

    def _resolve_uri(self, uri: str, origin: SchemaPath) -> str:
        try:
            return urljoin(self._uris[self._find_resource(origin)], uri)
        except ValueError:
            return uri

    def _index_schema(self) -> None:
        pending: list[tuple[SchemaPath, Any]] = [((), self._root)]
        while pending:
            path, node = pending.pop()
            if isinstance(node, list):
                pending += (((*path, str(index)), child) for index, child in enumerate(node))
            elif isinstance(node, dict):
                self._register_identifiers(path, node)
                for key, value in node.items():
                    if key in _MAP_KEYWORDS and isinstance(value, dict):
                        pending += (((*path, key, name), child) for name, child in value.items())
                    elif key not in _DATA_KEYWORDS and isinstance(value, dict | list):
                        pending.append(((*path, key), value))

    def _register_identifiers(self, path: SchemaPath, node: dict[str, Any]) -> None:
        identifier = node.get("$id", node.get("id"))
        uri, _, fragment = identifier.partition("#") if isinstance(identifier, str) else ("", "", "")
        if uri and not (path and self._ignores_ref_siblings and "$ref" in node):
            self._uris[path] = self._resolve_uri(uri, path)
        dynamic = "" if node.get("$recursiveAnchor") is True else node.get("$dynamicAnchor")
        if isinstance(dynamic, str):
            self._dynamic_anchors.setdefault(dynamic, []).append(path)
        for name in (fragment, node.get("$anchor"), dynamic):
            if name and isinstance(name, str):
                self._anchors[self._find_resource(path), name] = path
