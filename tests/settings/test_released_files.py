"""Settings files from every release load completely. Each release that adds a key adds a file to released/."""

import tomllib
from pathlib import Path

import pytest
from pydantic import SecretStr

from finish_guard.settings import load_settings

FILES = sorted(Path(__file__).with_name("released").glob("*.toml"))


def extract_file_values(value, file_value):
    """Returns the part of `value` that has keys in `file_value`, converted to TOML's types."""
    match value, file_value:
        case _, dict():
            return {key: extract_file_values(dict(value)[key], child) for key, child in file_value.items()}
        case _, list():
            return [extract_file_values(*pair) for pair in zip(value, file_value, strict=True)]
        case (SecretStr() as secret, _) | (object(key=SecretStr() as secret), _):
            return secret.get_secret_value()
        case Path(), _:
            return str(value)
    return value


@pytest.mark.parametrize("file", FILES, ids=lambda path: path.stem)
def test_released_settings_file_keeps_every_value(file, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("sk-second")
    file_value = tomllib.loads(file.read_text())

    assert extract_file_values(load_settings(file, {}, {}), file_value) == file_value
    assert not caplog.records
