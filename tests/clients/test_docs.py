"""Every example in docs/clients.md prints a valid completion's text, or the error code of a rejected one."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from finish_guard.simulator import mock_completion
from tests.clients.adapters import with_node

PAGE = (Path(__file__).parents[2] / "docs" / "clients.md").read_text()
DEFAULT_URL = "http://127.0.0.1:8417"
EXAMPLES = {
    title: (language, code)
    for title, language, code in re.findall(r"^## (.+?)\n.*?^```(\w+)\n(.*?)^```", PAGE, re.M | re.S)
}
COMMANDS = {"js": ["node", "--input-type=module", "--eval"], "sh": ["sh", "-c"]}


def run_example(language, code):
    if language in COMMANDS:
        subprocess.run([*COMMANDS[language], code], cwd=with_node.DIRECTORY, timeout=60)
    else:
        with ThreadPoolExecutor() as executor:  # `run_sync` would replace the adapters' event loop.
            executor.submit(exec, code, {}).result()


def test_every_code_block_is_collected():
    assert len(EXAMPLES) == PAGE.count("```") / 2


@pytest.mark.parametrize(("language", "code"), EXAMPLES.values(), ids=list(EXAMPLES))
@pytest.mark.parametrize(
    ("finish_reason", "expected_output"),
    [("stop", "Good morning."), ("length", "output_truncated")],
    ids=["valid", "truncated"],
)
def test_example_prints_text_or_error_code(language, code, finish_reason, expected_output, deepseek, guard, capfd):
    assert DEFAULT_URL in code
    deepseek.enqueue_responses(mock_completion("Good morning.", reasoning="Greet them.", finish_reason=finish_reason))
    run_example(language, code.replace(DEFAULT_URL, guard.url))
    assert expected_output in capfd.readouterr().out
