"""Generated and handwritten schemas, each with a valid document and a similar invalid one."""

import json
from typing import Annotated, Literal, TypeVar

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, ValidationError

from finish_guard.validation.schemas.messages import SchemaJob
from finish_guard.validation.schemas.worker import run_job

DRAFT4, DRAFT7 = (f"http://json-schema.org/draft-0{version}/schema#" for version in (4, 7))
DRAFT2019 = "https://json-schema.org/draft/2019-09/schema"
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
BAD_REGEX = {"type": "string", "pattern": "("}


def validate_document(schema, document):
    return list(run_job(SchemaJob(1, [json.dumps(schema).encode()], [(0, json.dumps(document).encode())])))[-1]


def get_results(schema, *documents):
    return [validate_document(schema, document).result for document in documents]


def nest_all_of(depth, innermost):
    return innermost if not depth else {"allOf": [nest_all_of(depth - 1, innermost)]}


def build_ref_schema(name, reference):
    return {"$defs": {name: INTEGER}, "items": {"$ref": reference}}


# fmt: off
SCHEMAS = [
    # Each row has a schema, a valid document, an invalid document and the expected error location.
    ({"type": "string", "description": None, "title": 1, "enum": None, "examples": {}}, "a", 1, "#/type"),
    ({"const": None}, None, 0, "#/const"),
    ({"type": "string", "format": "email", "contentEncoding": "base64", "$schema": DRAFT7}, "?", 1, "#/type"),
    ({"type": "string", "$schema": "urn:unheard-of"}, "\ud83d", 1, "#/type"),
    ({"type": ["STRING", "string"]}, "a", 1, "#/type"),
    ({"required": ["a", "a"]}, {"a": 1}, {}, "#/required"),
    ({"anyOf": [{"type": "null"}, INTEGER]}, 10**30, "a", "#/anyOf"),
    ({"oneOf": [INTEGER, {"minimum": 2}], "description": None}, 1, 2, "#/oneOf"),
    ({"multipleOf": 0.01}, 19.99, 0.001, "#/multipleOf"),
    ({"properties": {"rate limit": False}}, {}, {"rate limit": 1}, "#/properties/rate%20limit"),
    ({"properties": {"nullable": STRING, "$ref": STRING}}, {"$ref": "a"}, {"$ref": 1}, "#/properties/$ref/type"),
    ({"const": {"$ref": "#/a", "pattern": "("}}, {"$ref": "#/a", "pattern": "("}, {}, "#/const"),
    (nest_all_of(150, STRING), "a", 1, "#/allOf/0/allOf/0"),
    # Older drafts, declared or not
    ({"items": [STRING, INTEGER]}, ["a", 1, None], ["a", "b"], "#/items/1/type"),
    ({"items": [STRING], "additionalItems": INTEGER}, ["a", 1], ["a", "b"], "#/additionalItems/type"),
    ({"items": STRING, "additionalItems": False}, ["a", "b"], [1], "#/items/type"),
    ({"$schema": DRAFT7, "prefixItems": [STRING], "items": False}, ["a"], ["a", 1], "#/items"),
    ({"$schema": DRAFT2019, "minimum": 0, "exclusiveMinimum": True}, 1, 0, "#/exclusiveMinimum"),
    ({"maximum": 5, "exclusiveMaximum": False}, 5, 6, "#/maximum"),
    ({"$schema": DRAFT4, "type": "integer", "exclusiveMaximum": 5}, 4.0, 5, "#/exclusiveMaximum"),
    ({"dependencies": {"a": ["b"], "c": {"maxProperties": 1}}}, {"a": 1, "b": 1}, {"a": 1}, "#/dependencies/a"),
    ({"dependencies": {"a": ["b"], "c": {"maxProperties": 1}}}, {"c": 1}, {"c": 1, "b": 1}, "#/dependencies/c"),
    # OpenAPI 3.0
    ({"type": "string", "nullable": True}, None, 1, "#/type"),
    ({"type": "string", "nullable": False}, "a", None, "#/type"),
    ({"enum": ["a"], "nullable": True}, None, "b", "#/enum"),
    ({"anyOf": [STRING, INTEGER], "nullable": True}, None, [], "#/anyOf"),
    ({"items": STRING, "nullable": True}, None, [None], "#/items/type"),
    ({"components": {"schemas": {"A": STRING}}, "$ref": "#/components/schemas/A", "nullable": True}, None, 1,
     "#/components/schemas/A/type"),
    # References
    (build_ref_schema("Page[Item]", "#/$defs/Page[Item]"), [1], ["a"], "#/$defs/Page%5BItem%5D/type"),
    (build_ref_schema("Page[Item]", "#/$defs/Page%5BItem%5D"), [1], ["a"], "#/$defs/Page"),
    (build_ref_schema("商品", "#/$defs/商品"), [1], ["a"], "#/$defs/%E5"),
    (build_ref_schema("a/b c~", "#/$defs/a~1b c~0"), [1], ["a"], "#/$defs/a"),
    (build_ref_schema("100%25", "#/$defs/100%25"), [1], ["a"], "#/$defs/100"),
    ({"items": [INTEGER, {"$ref": "#/items/0"}]}, [1, 2], [1, "a"], "#/items/0/type"),
    ({"type": "array", "items": {"$ref": "#"}}, [[[]]], [[1]], "#/type"),
    ({"$id": "#root", "properties": {"a": {"$id": "#/properties/a", **STRING}}}, {"a": ""}, {"a": 1}, "#/properties/a"),
    ({"definitions": {"a": {"$id": "#a", **STRING}}, "items": {"$ref": "#a"}}, ["a"], [1], "#/definitions/a/type"),
    ({"$defs": {"a": {"$anchor": "a", **STRING}}, "items": {"$ref": "#a"}}, ["a"], [1], "#/$defs/a/type"),
    ({"$id": "/x/root", "$defs": {"a": {"$id": "a", "$defs": {"b": STRING}, "$ref": "#/$defs/b"}, "b": INTEGER},
      "$ref": "/x/a"}, "a", 1, "#/$defs/a/$defs/b/type"),
    ({"$defs": {"a": {"id": "A", "$ref": "#/$defs/b"}, "b": STRING}, "$ref": "#/$defs/a"}, "a", 1, "#/$defs/b/type"),
    ({"$defs": {"a": STRING}, "$ref": "#/$defs/a", "maxLength": 1}, "a", "ab", "#/maxLength"),
    ({"$schema": DRAFT7, "$defs": {"a": STRING}, "$ref": "#/$defs/a", "maxLength": 1}, "ab", 1, "#/$defs/a/type"),
    ({"$dynamicAnchor": "n", "maxItems": 1, "$ref": "list",
      "$defs": {"list": {"$id": "list", "$dynamicAnchor": "n", "items": {"$dynamicRef": "#n"}}}}, [[1]], [[1, 2]],
     "#/maxItems"),
    ({"$schema": DRAFT7, "items": {"$id": "sub/", "$ref": "a"},
      "definitions": {"a": {"$id": "a", **STRING}, "b": {"$id": "sub/a", **INTEGER}}},
     ["a"], [1], "#/definitions/a/type"),
    ({"$recursiveAnchor": True, "type": "array", "items": {"$recursiveRef": "#"}}, [[]], [1], "#/type"),
    ({"$ref": DRAFT7}, STRING, {"type": 1}, ""),
    # Only keywords that cannot be parsed are ignored.
    ({"properties": {"a": {"type": "string", "required": True}}}, {}, {"a": 1}, "#/properties/a/type"),
    ({"type": "text", "maxLength": 1, "minLength": "1"}, "", "ab", "#/maxLength"),
    (BAD_REGEX, "a", 1, "#/type"),
    ({"$ref": "#/$defs/missing", "required": ["a"]}, {"a": 1}, {}, "#/required"),
    ({"properties": {"a": "string"}, "additionalProperties": False}, {"a": 1}, {"b": 1}, "#/additionalProperties"),
    # An ignored keyword does not cause a rejection.
    ({"not": BAD_REGEX, "maxLength": 1}, "a", "ab", "#/maxLength"),
    ({"$defs": {"a": BAD_REGEX}, "not": {"$ref": "#/$defs/a"}, "maxLength": 1}, "a", "ab", "#/maxLength"),
    ({"oneOf": [BAD_REGEX, STRING]}, "a", 1, "#/"),
    ({"if": BAD_REGEX, "then": {"maxLength": 1}, "else": {"minLength": 3}}, "abc", "ab", "#/"),
    ({"contains": BAD_REGEX, "maxContains": 1}, ["a", "b"], [1], "#/"),
    ({"patternProperties": {"(": STRING, "^n": INTEGER}, "additionalProperties": False}, {"a": ""}, {"n": ""},
     "#/patternProperties/%5En/type"),
    ({"allOf": [{"$ref": "other.json"}], "unevaluatedProperties": False, "type": "object"}, {"a": 1}, 1, "#/type"),
    # An ignored keyword does not relax its sibling keywords.
    ({"properties": {"a": BAD_REGEX, "b": {"not": STRING}}}, {"b": 1}, {"b": ""}, "#/properties/b/not"),
    ({"properties": {"a": BAD_REGEX}, "unevaluatedProperties": False}, {"a": ""}, {"b": 1}, "#/unevaluatedProperties"),
    # One regex flavor applies to the entire document.
    ({"not": {"pattern": r"^\w+$"}}, "杭州", "a", "#/not"),
    ({"patternProperties": {r"^\w+$": INTEGER}, "additionalProperties": False}, {"杭州": 1}, {"杭 州": 1}, "#/add"),
    ({"items": {"pattern": r"^\w+$", "maxLength": 2}}, ["杭州"], ["杭州", "abc"], "#/items/maxLength"),
]
PATTERNS = [
    # Each row has a pattern, the texts that match and the texts that do not match.
    (r"^\w+$", ["a_1", "杭州", "Zürich", "हिन्दी", "ไม้", "Київ"], ["a b", "杭州。", "😀", ""]),
    (r"^\w{1,255}$", ["杭" * 255], ["杭" * 256]),
    (r"^[\w-.]+$", ["a-b.c", "杭-州"], ["a/b", "a,b"]),
    (r"^[.-\w]+$", ["a-b.c"], ["a/b"]),
    (r"^\W+$", ["杭州", "!"], ["a"]),
    (r"^[^\W\d_]+$", ["杭州", "abc"], ["a1", "a_", "杭 州"]),
    (r"^[\W\d]+$", ["1!"], ["a"]),
    (r"^\d+$", ["12", "١٢"], ["1a", "一"]),
    (r"\bcat\b", ["a cat", "杭cat州"], ["cats"]),
    (r"^\b杭州\b$", ["杭州"], ["杭"]),
    (r"\Aa+\Z", ["aa"], ["aaZ", "ba", "a\n"]),
    (r"^\\Z\\w$", ["\\Z\\w"], ["\\", "\\Z\\a"]),
    (r"^(?P<q>['x])a(?P=q)$", ["xax"], ["xa'"]),
    (r"^a\-b\/\ \é\_\<\]\>", ["a-b/ é_<]>"], ["a-b/ é_]"]),  # zod's startsWith
    (r"^(?!\.)(?=.*@)[\w.@]+$", ["a@b"], [".a@b"]),
    (r"^{a}]{,2}$", ["{a}", "{a}]]"], ["{a}]]]", "a"]),
    (r"^[^]+$", ["a\nb"], [""]),
    (r"^[^]]+$", ["ab"], ["]a"]),
    (r"^[[a^]+$", ["[a^"], ["b"]),
    (r"^[[:alpha:]_]+$", ["ab_"], ["a1", ":"]),
    (r"^.+$", ["a\rb"], ["a\nb"]),
    (r"(?s)^a.b$", ["a\nb"], ["ab"]),
    (r"(?m)^b$", ["a\nb\nc"], ["ab"]),
    (r"(?i)^abc$", ["ABC"], ["ABD"]),
    ("(?x) ^a b$ # two letters", ["ab"], ["a b"]),
    (r"^\pL\p{Han}[\u4e00-\u9fa5]\x41$", ["é杭州A"], ["éa州A"]),
    (r"^\U0001F600\x{1F600}\u{1F600}\ud83d\ude00$", ["😀" * 4], ["😀" * 3]),
    (r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$", ["😀"], ["a"]),
    (r"^[\ud800-\udbff][\udc00-\udfff]$", ["😀"], []),
    (r"^[a-z&&[^aeiou]]+$", ["xyz"], []),
]
# fmt: on


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "location"), SCHEMAS, ids=[json.dumps(row[0])[:80] for row in SCHEMAS]
)
def test_schema_accepts_valid_document_and_locates_violation(schema, valid, invalid, location):
    assert get_results(schema, valid, invalid) == ["valid", "invalid"]
    assert validate_document(schema, invalid).detail.startswith(location)


@pytest.mark.parametrize(("pattern", "valid", "invalid"), PATTERNS, ids=[row[0] for row in PATTERNS])
def test_pattern_matches_only_expected_texts(pattern, valid, invalid):
    assert get_results({"pattern": pattern}, *valid, *invalid) == ["valid"] * len(valid) + ["invalid"] * len(invalid)


T = TypeVar("T")


class 商品(BaseModel):
    kind: Literal["item"]
    name: Annotated[str, Field(pattern=r"^\w[\w .-]*$")]
    size: tuple[int, str] | None = None


class Box(BaseModel):
    kind: Literal["box"]
    holds: list[Annotated[商品 | Box, Field(discriminator="kind")]]


class Page[T](BaseModel):
    rows: Annotated[list[T], Field(max_length=1)]


class Shelf(BaseModel):
    page: Page[Box]


@pytest.mark.parametrize(
    "extra_fields",
    [
        pytest.param({}, id="default-size"),
        pytest.param({"size": None}, id="null-size"),
        pytest.param({"size": [1, "m"]}, id="valid-tuple"),
        pytest.param({"size": [1]}, id="short-tuple"),
        pytest.param({"kind": "box"}, id="wrong-kind"),
    ],
)
@pytest.mark.parametrize("name", ["tea", "龙井 茶", "चाय", "-tea", "茶!", 1])
def test_verdict_matches_pydantic(name, extra_fields):
    document = {"page": {"rows": [{"kind": "box", "holds": [{"kind": "item", "name": name} | extra_fields]}]}}
    try:
        expected = Shelf.model_validate(document) and "valid"
    except ValidationError:
        expected = "invalid"
    assert get_results(Shelf.model_json_schema(), document) == [expected]


NAMES = st.sampled_from("ab")
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 2.5, "", "a", "bb"]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(NAMES, children),
    max_leaves=4,
)


def build_schema_strategy(leaves):
    def extend_schema(subschema):
        unary_keywords = [
            "not",
            "if",
            "then",
            "else",
            "items",
            "contains",
            "additionalProperties",
            "unevaluatedProperties",
        ]
        keyword = st.one_of(
            st.tuples(st.sampled_from(unary_keywords), subschema),
            st.tuples(
                st.sampled_from(["allOf", "anyOf", "oneOf", "prefixItems"]), st.lists(subschema, min_size=1, max_size=2)
            ),
            st.tuples(
                st.sampled_from(["properties", "patternProperties", "dependentSchemas"]),
                st.dictionaries(NAMES, subschema),
            ),
            st.just(("maxContains", 1)),
        )
        return st.lists(keyword, max_size=3).map(dict)

    return st.recursive(
        st.sampled_from([False, STRING, INTEGER, {"required": ["a"]}, *leaves]), extend_schema, max_leaves=6
    )


@settings(max_examples=150)
@given(build_schema_strategy([{"pattern": "^a"}] * 3), st.lists(VALUES, min_size=3, max_size=3))
def test_normalization_preserves_verdict_and_invalid_keyword_adds_no_rejection(schema, documents):
    invalid_schema = json.loads(json.dumps(schema).replace("^a", "("))
    for document in documents:
        is_valid = jsonschema_rs.is_valid(schema, document)
        assert get_results(schema, document) == ["valid" if is_valid else "invalid"]
        assert not is_valid or get_results(invalid_schema, document) == ["valid"]


KEYWORDS = "type enum required items additionalItems properties patternProperties pattern $ref $id $schema $dynamicRef"
KEYWORDS += " allOf oneOf not if dependencies minimum exclusiveMinimum multipleOf maxLength nullable $anchor $defs"
ARBITRARY_SCHEMAS = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 1.5, 1e300, 10**30, "", "#", "#/items", "//[", "string", "\\", "[a"]),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS.split()), children, max_size=4)
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(ARBITRARY_SCHEMAS, VALUES)
def test_arbitrary_schema_gives_verdict(schema, document):
    assert validate_document(schema, document).result != "failed"
