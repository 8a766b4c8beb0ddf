import ssl
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import trustme


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    """Paths of PEM files from a private CA, and a factory for an SSL context that trusts the CA."""
    directory = tmp_path_factory.mktemp("pki")
    authority = trustme.CA()
    server = authority.issue_cert("127.0.0.1")
    client = authority.issue_cert("finish-guard.example")
    blobs = {
        "ca": authority.cert_pem,
        "server_cert": server.cert_chain_pems[0],
        "server_key": server.private_key_pem,
        "server_both": server.private_key_and_cert_chain_pem,
        "client_cert": client.cert_chain_pems[0],
        "client_key": client.private_key_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(directory / name)
    files = {name: str(directory / name) for name in blobs}
    return SimpleNamespace(**files, create_client_context=lambda: ssl.create_default_context(cafile=files["ca"]))
