"""The values in Gemma 4's calls: JSON with bare keys, and with strings between two tokens and never escaped."""

import re
from typing import Any

from strata_core.text.conversation import Json
from strata_core.text.formats.text_values import PYTHON_WORDS, string_pattern, variants_of
from strata_core.text.grammar import Grammar
from strata_core.text.json_values import MAX_DEPTH, json_text, parse_json

QUOTE = '<|"|>'
_BARE_KEY = r"[^\s<>:,{}\[\]](?:[^\n<>:,{}\[\]]*[^\s<>:,{}\[\]])?"
_STRING = re.compile(rf"\s*{re.escape(QUOTE)}(.*?){re.escape(QUOTE)}", re.DOTALL)
_KEY, _SCALAR, _MARK = (re.compile(rf"\s*({part})") for part in (_BARE_KEY, r"[\w.+-]+", r"[{}\[\]:,]"))

_FREE_DEPTH = 4  # a grammar lets a value that has no schema nest this deeply
_MOST_VALUES = 5000  # in one tool's grammar
_NOT_ENFORCED = frozenset(
    """$ref allOf not if uniqueItems prefixItems contains patternProperties propertyNames minProperties maxProperties
    dependentRequired dependentSchemas""".split()  # noqa: SIM905
)


def read_value(text: str, start: int, depth: int = 0) -> tuple[Any, int]:
    """Returns the value at `start`, and where it ends. Raises ValueError if there is no whole one."""
    if string := _STRING.match(text, start):
        return string[1], string.end()
    if scalar := _SCALAR.match(text, start):
        return parse_json(PYTHON_WORDS.get(scalar[1], scalar[1])), scalar.end()
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    opener, position = _mark(text, start, "{[")
    closer, keys, values = "}" if opener == "{" else "]", [], []
    if (empty := _MARK.match(text, position)) and empty[1] == closer:
        return {} if opener == "{" else [], empty.end()
    mark = ","
    while mark == ",":
        if opener == "{":
            if not (key := _STRING.match(text, position) or _KEY.match(text, position)):
                raise ValueError("a key is missing")
            keys.append(key[1])
            _, position = _mark(text, key.end(), ":")
        value, position = read_value(text, position, depth + 1)
        values.append(value)
        mark, position = _mark(text, position, "," + closer)
    return dict(zip(keys, values, strict=True)) if opener == "{" else values, position


def _mark(text: str, start: int, expected: str) -> tuple[str, int]:
    if not (mark := _MARK.match(text, start)) or mark[1] not in expected:
        raise ValueError(f"one of {expected} is missing")
    return mark[1], mark.end()


class ValueRules:
    """Writes the rules for the values of one tool, whose whole schema is `root`."""

    def __init__(self, grammar: Grammar, root: Json) -> None:
        self._grammar, self._root, self._values = grammar, root, 0

    def value(self, schema: object, depth: int = 0) -> str:
        self._values += 1
        if depth > MAX_DEPTH or self._values > _MOST_VALUES:
            raise ValueError("the schema is recursive or too large for this model's syntax")
        if not (rules := [self._variant(variant, depth + 1) for variant in variants_of(schema, self._root)]):
            raise ValueError("a parameter's schema allows no value")
        return self._grammar.one_of(rules)

    def _variant(self, schema: Json, depth: int) -> str:
        if unsupported := _NOT_ENFORCED.intersection(schema):
            raise ValueError(f"{min(unsupported)!r} is not supported here")
        if "enum" in schema:
            return self._grammar.one_of(map(self._constant, schema["enum"]))
        match schema.get("type"):
            case None:
                return self._free()
            case "string":
                return self._string(schema)
            case "array":
                return self._array(schema, depth)
            case "object":
                return self._object(schema, depth)
        return self._grammar.json(schema)

    def _constant(self, value: object) -> str:
        if isinstance(value, dict | list):
            raise ValueError("an enum of objects or arrays is not supported here")
        quote, literal = self._grammar.marker(QUOTE), self._grammar.literal
        return (
            f"{quote} {literal(value) if value else ''} {quote}"
            if isinstance(value, str)
            else literal(json_text(value))
        )

    def _string(self, schema: Json) -> str:
        grammar = self._grammar
        return f"{grammar.marker(QUOTE)} {grammar.through(QUOTE, string_pattern(schema, re.escape(QUOTE)))}"

    def _array(self, schema: Json, depth: int) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if type(least) is not int or least < 0 or (most is not None and (type(most) is not int or most < least)):
            raise ValueError("minItems and maxItems must be counts, in order")
        if most == 0:
            return '"[]"'
        item = self.value(schema.get("items"), depth)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Json, depth: int) -> str:
        properties, required, others = (schema.get(key) for key in ("properties", "required", "additionalProperties"))
        if not isinstance(properties, dict):
            return '"{}"' if others is False else self._free_object(self.value(others, depth))
        # From the last key to the first: what may come after a comma, and what may come with none before it.
        grammar, rest, starts, may_be_empty = self._grammar, "", list[str](), True
        for key in sorted(properties, key=str.lower, reverse=True):  # The template sorts them, and the model follows.
            if not re.fullmatch(_BARE_KEY, key):
                raise ValueError(f"this model cannot write a parameter named {key!r:.80}")
            pair = f"{grammar.literal(key + ':')} {self.value(properties[key], depth)}"
            is_required = isinstance(required, list) and key in required
            starts = [f"{pair} {rest}"] if is_required else [f"{pair} {rest}", *starts]
            rest = grammar.rule(f'("," {pair}){"" if is_required else "?"} {rest}')
            may_be_empty &= not is_required
        return f'"{{" {grammar.one_of(starts)}{"?" * may_be_empty} "}}"' if starts else '"{}"'

    def _free_object(self, value: str) -> str:
        pair = self._grammar.rule(rf'/[\w$@.-]+/ ":" {value}')
        return f'"{{" ({pair} ("," {pair})*)? "}}"'

    def _free(self) -> str:
        scalars = [self._string({}), self._grammar.json({"type": ["number", "boolean", "null"]})]
        value = self._grammar.one_of(scalars)
        for _ in range(_FREE_DEPTH):
            value = self._grammar.one_of([*scalars, self._free_object(value), f'"[" ({value} ("," {value})*)? "]"'])
        return value
