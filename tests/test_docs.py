"""The documentation matches the code."""

import re
from pathlib import Path
from typing import get_args

import pytest

from finish_guard.models.adaptations import AdaptationName
from finish_guard.models.errors import ERROR_SPECS
from finish_guard.retry.state import StopReason
from finish_guard.settings import load_settings
from finish_guard.settings.policy import HandoverKind
from finish_guard.settings.profiles import BUILT_IN_PROFILES
from finish_guard.simulator import mock_completion
from finish_guard.simulator.scenarios import TEXT

ROOT = Path(__file__).parents[1]
DEFAULT_URL = "http://127.0.0.1:8417"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_every_error_code_is_documented_with_its_status():
    rows = (ROOT / "docs/errors.md").read_text().splitlines()
    for code, spec in ERROR_SPECS.items():
        assert any(row.startswith(f"| `{code}` ") and f"| {spec.status} |" in row for row in rows), code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_path = page.parent / target if target else page
        assert linked_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_settings_examples_load(tmp_path):
    examples = [
        block for page in PAGES for block in find_code_blocks(page, "toml") if not re.search(r"_(file|cert) =", block)
    ]
    assert examples
    for example in examples:
        (tmp_path / "config.toml").write_text(example)
        load_settings(tmp_path / "config.toml", {}, {})


@pytest.mark.parametrize(
    ("page_name", "names"),
    [
        pytest.param("adaptations.md", get_args(AdaptationName), id="adaptations"),
        pytest.param("recovery.md", get_args(HandoverKind), id="hand_over"),
        pytest.param("observability.md", get_args(StopReason), id="gave_up"),
        pytest.param("settings.md", BUILT_IN_PROFILES, id="profiles"),
    ],
)
def test_every_public_value_is_documented(page_name, names):
    page = (ROOT / "docs" / page_name).read_text()
    assert [name for name in names if f"`{name}`" not in page] == []


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.fixture
def run_python_examples(guard, monkeypatch, capsys):
    """Runs the Python blocks of a page in order, against the proxy, and returns the lines that they print."""
    monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-test")

    def run_examples(page_path):
        source = "\n".join(find_code_blocks(ROOT / page_path, "python"))
        assert source.count("OpenAI(") == source.count(f'OpenAI(base_url="{DEFAULT_URL}/') > 0
        exec(source.replace(DEFAULT_URL, guard.url), {})
        return capsys.readouterr().out.splitlines()

    return run_examples


@pytest.mark.parametrize(
    ("text", "finish_reason", "expected_line"),
    [
        pytest.param('{"city": "Hangzhou"}', "stop", "Hangzhou", id="valid"),
        pytest.param('{"town": "Hangzhou"}', "stop", "schema_mismatch", id="wrong-key"),
        pytest.param('{"city": "Hang', "length", "output_truncated", id="truncated"),
    ],
)
def test_readme_example_prints_city_or_error_code(deepseek, run_python_examples, text, finish_reason, expected_line):
    deepseek.default_response = lambda _: mock_completion(text, finish_reason=finish_reason)

    assert run_python_examples("README.md") == [expected_line]


def test_sdk_examples_print_expected_output(run_python_examples):
    assert run_python_examples("docs/sdk.md") == [TEXT, "output_truncated", "Hangzhou", TEXT]
