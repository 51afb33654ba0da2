"""The image's health check: exits 0 if the server in this container is ready."""

import os
import socket
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

HOST, PORT = "127.0.0.1", int(os.environ.get("TENSERVE_PORT") or 8000)
TIMEOUT = 4


def is_ready() -> bool:
    if os.environ.get("TENSERVE_SSL_CA_CERTS"):
        # With no client certificate to show, an open port is all that can be seen.
        socket.create_connection((HOST, PORT), TIMEOUT).close()
        return True
    connection = HTTPConnection(HOST, PORT, TIMEOUT)
    if os.environ.get("TENSERVE_SSL_CERTFILE"):
        # The certificate names the service, not the loopback address.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(HOST, PORT, timeout=TIMEOUT, context=context)
    connection.request("GET", "/v2/health/ready")
    return connection.getresponse().status == 200


try:
    sys.exit(0 if is_ready() else "not ready")
except OSError as error:
    sys.exit(str(error))
