"""The four completion APIs. Each dialect parses its requests and responses, and formats its errors."""

from finish_guard.dialects.base import Dialect
from finish_guard.dialects.chat import ChatDialect
from finish_guard.dialects.fim import FimDialect
from finish_guard.dialects.messages import MessagesDialect
from finish_guard.dialects.responses import ResponsesDialect

# Chat precedes FIM, because the FIM path is a suffix of the chat path.
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (ChatDialect(), FimDialect(), MessagesDialect(), ResponsesDialect())
}
