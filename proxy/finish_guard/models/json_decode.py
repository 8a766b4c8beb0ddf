"""Decodes JSON as leniently as the SDKs do, and raises `ParseError` for every decoding failure."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable

from msgspec import Raw, ValidationError
from msgspec.json import Decoder

JsonBytes = bytes | bytearray | Raw

NULL = Raw(b"null")

_HIGH_SURROGATE = rb"[89ab][0-9a-f]{2}"
_LOW_SURROGATE = rb"[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(
    rb"\\u(?i:d(?:%b(?!\\ud[c-f])|(?<!\\ud%b\\ud)%b))" % (_HIGH_SURROGATE, _HIGH_SURROGATE, _LOW_SURROGATE)
)
_LOGPROB_LIST = re.compile(rb'"token_logprobs":\s*\[[^\]"]*+\]')


class ParseError(ValueError):
    """The bytes are not JSON of the expected shape. The message never quotes them."""


def decode_response[T](decoder: Decoder[T], data: JsonBytes) -> T:
    """Decodes upstream JSON, which may have a BOM or a logprob of `-Infinity`."""
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError) as error:
        return _decode_with_repairs(
            decoder, data, error, _drop_bom, _repair_logprobs, _repair_surrogates, _repair_numbers
        )


def decode_request[T](decoder: Decoder[T], data: JsonBytes) -> T:
    """Decodes client JSON, which may have lone surrogate escapes."""
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError) as error:
        return _decode_with_repairs(decoder, data, error, _repair_surrogates)


def decode_model_json[T](decoder: Decoder[T], data: JsonBytes) -> T:
    """Decodes model output, which any client's parser must accept. Surrogate escapes may be altered."""
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError) as error:
        return _decode_with_repairs(decoder, data, error, _drop_surrogates)


def decode_or_default[T](default: T, decoder: Decoder[T], data: JsonBytes) -> T:
    """Returns `default` if `data` does not decode. Validating the request is left to the upstream."""
    try:
        return decode_response(decoder, data)
    except ParseError:
        return default


def _decode_with_repairs[T](
    decoder: Decoder[T], data: JsonBytes, error: Exception, *repairs: Callable[[bytes], bytes]
) -> T:
    """Applies `repairs` in order until `data` decodes. Each repair makes a few passes over `data`."""
    data = bytes(data)
    for repair in repairs:
        if isinstance(error, ValidationError | RecursionError):
            break
        if (repaired := repair(data)) != data:
            data = repaired
            try:
                return decoder.decode(data)
            except (ValueError, RecursionError) as next_error:
                error = next_error
    if isinstance(error, RecursionError):
        raise ParseError("it is nested too deeply") from None
    raise ParseError("it is not UTF-8" if isinstance(error, UnicodeDecodeError) else str(error)) from None


def _drop_bom(data: bytes) -> bytes:
    return data.removeprefix(BOM_UTF8)


def _repair_logprobs(data: bytes) -> bytes:
    """Replaces `-Infinity` after a logprob key. Strings cannot match, because their quotes are escaped."""
    for key in (b'logprob":', b'logprob": '):
        data = data.replace(key + b"-Infinity", key + b"-9999.000")
    return data


def _repair_numbers(data: bytes) -> bytes:
    literals = [literal for literal in (b"-Infinity", b"NaN") if literal in data]
    if literals:
        # Once escaped quotes are rewritten, `":` always ends a key.
        data = _LOGPROB_LIST.sub(b'"token_logprobs":null', _normalize_backslashes(data).replace(rb"\"", rb"\u0022"))
    for literal in literals:
        for key_end in (b'":', b'": '):
            data = data.replace(key_end + literal, key_end + b"0".ljust(len(literal)))
    return data


def _repair_surrogates(data: bytes) -> bytes:
    """Replaces lone surrogates, which msgspec rejects. JavaScript sends them when it splits an emoji."""
    if rb"\ud" not in data and rb"\uD" not in data:
        return data
    return _LONE_SURROGATE.sub(rb"\\ufffd", _normalize_backslashes(data))


def _drop_surrogates(data: bytes) -> bytes:
    """Overwrites all surrogate escapes, which is much faster than finding the lone ones."""
    return data.replace(rb"\ud", rb"\u0").replace(rb"\uD", rb"\u0")


def _normalize_backslashes(data: bytes) -> bytes:
    """Rewrites escaped backslashes, so that every remaining backslash starts an escape sequence."""
    return data.replace(rb"\\", rb"\u005c")
