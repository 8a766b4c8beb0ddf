"""The TLS options for an upstream: the trusted certificate authorities and the client certificate."""

import atexit
import os
import re
import ssl
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

import certifi
import pycurl

from finish_guard.settings import SettingsError, UpstreamSettings
from finish_guard.upstream.curl import CurlOptions

# A Python that was built on another system does not have the path of this system's CA store.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(rb"-----BEGIN [A-Z0-9 ]*CERTIFICATE-----[^-]+-----END [A-Z0-9 ]*CERTIFICATE-----")


def build_tls_options(settings: UpstreamSettings, section_name: str) -> CurlOptions:
    """As in the SDKs, `SSL_CERT_FILE` or else `SSL_CERT_DIR` replaces the default CAs. `ca_file` adds to them."""
    file = os.environ.get("SSL_CERT_FILE")
    directory = os.environ.get("SSL_CERT_DIR")
    _validate_pem_files(settings, section_name, file)
    if file:
        sources = [Path(file)]
    elif directory:
        sources = _list_certificate_files(directory)
    else:
        sources = _list_default_ca_files()
    if settings.ca_file:
        sources.append(settings.ca_file)
    bundle = _get_bundle_path(_read_certificates(sources))
    options: dict[int, object] = {pycurl.CAINFO: bundle, pycurl.PROXY_CAINFO: bundle}
    if sys.platform == "darwin" and not file and not directory:
        # Uses the macOS keychain.
        options[pycurl.SSL_OPTIONS] = options[pycurl.PROXY_SSL_OPTIONS] = pycurl.SSLOPT_NATIVE_CA
    for option, path in ((pycurl.SSLCERT, settings.client_cert), (pycurl.SSLKEY, settings.client_key)):
        if path:
            options[option] = bytes(path.absolute())
    return options


def _validate_pem_files(settings: UpstreamSettings, section_name: str, cert_file: str | None) -> None:
    """Raises `SettingsError` at startup, because libcurl would not open these files until the first request."""
    try:
        for name, path in (("SSL_CERT_FILE", cert_file), (f"{section_name}.ca_file", settings.ca_file)):  # noqa: B007
            if path:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        if settings.client_cert:
            name = f"{section_name}.client_cert with client_key"
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(settings.client_cert, settings.client_key, "")
    except OSError as error:
        raise SettingsError(f"{name} is not usable, unencrypted PEM: {error.strerror}") from None


def _list_default_ca_files() -> list[Path]:
    system = ssl.get_default_verify_paths()
    files = (certifi.where(), system.openssl_cafile, *_SYSTEM_BUNDLES)
    return [*map(Path, files), *_list_certificate_files(system.openssl_capath)]


def _list_certificate_files(directories: str) -> list[Path]:
    """OpenSSL trusts only the files in `directories` that are named after their subject hash."""
    pattern = "[0-9a-f]" * 8 + ".[0-9]*"
    return [
        file
        for directory in directories.split(os.pathsep)
        if directory
        for file in sorted(Path(directory).glob(pattern))
    ]


def _read_certificates(files: list[Path]) -> bytes:
    certificates = []
    for file in files:
        with suppress(OSError):  # Most systems have only one of `_SYSTEM_BUNDLES`.
            certificates += _CERTIFICATE.findall(file.read_bytes())
    return b"\n".join(dict.fromkeys(certificates)) + b"\n"


def _get_bundle_path(certificates: bytes) -> str:
    """Returns a path, because libcurl parses a CA file once, but an in-memory blob once per connection."""
    file = _create_bundle_file(certificates)
    return file.name if isinstance(file.name, str) else f"/proc/self/fd/{file.fileno()}"


@cache
def _create_bundle_file(content: bytes) -> IO[bytes]:
    """The file exists until the process exits. On Linux it is in memory, as a container may be read-only."""
    file: IO[bytes]
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        file = os.fdopen(os.memfd_create("authorities"), "wb")
    else:
        file = tempfile.NamedTemporaryFile(suffix=".pem")  # noqa: SIM115
    atexit.register(file.close)  # Closing the file deletes it.
    file.write(content)
    file.flush()
    return file
