"""The input and the result of one run of an adapter."""

from dataclasses import dataclass, field

from tests.harness import CITY_SCHEMA

API_KEY = "sk-simulated"
MODEL = "deepseek-flash"
PROMPT = "What is the weather at the West Lake?"
FORECAST = "Light rain."
WEATHER_TOOL = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY_SCHEMA}


@dataclass
class Job:
    """An adapter sends PROMPT, runs the tool until the model stops calling it, and returns the final output."""

    url: str
    stream: bool
    has_tool: bool
    tool_invocations: list[str] = field(default_factory=list)  # The `city` argument of each invocation.
    output: str | dict | None = None
    error: str | None = None

    def run_tool(self, city):
        self.tool_invocations.append(city)
        return FORECAST

    def build_tool_options(self, tool):
        """Returns the keyword arguments that declare `tool`, or none if `has_tool` is false."""
        return {"tools": [tool]} if self.has_tool else {}

    @property
    def functions(self):
        """The tools as Python functions, for frameworks that derive a schema from a signature."""

        def get_weather(city: str) -> str:
            """The weather in a city."""
            return self.run_tool(city)

        return [get_weather] if self.has_tool else []
