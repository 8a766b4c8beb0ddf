"""A certificate for a server on loopback."""

import ssl

import trustme


def create_server_context(ca_file):
    """Writes the private authority's certificate to `ca_file`, for the proxy to trust."""
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file)
    return context
