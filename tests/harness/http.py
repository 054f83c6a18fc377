"""Just enough of an HTTP client: no redirects, no proxies, and no exception for a status."""

import http.client
import json as json_module
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self):
        return json_module.loads(self.text) if self.text else None


def request(method, url, form=None, json=None, headers=None, timeout=30, tls=None):
    parts, headers, body = urlsplit(url), dict(headers or {}), None
    if form is not None:
        headers["Content-Type"], body = "application/x-www-form-urlencoded", urlencode(form, True)
    if json is not None:
        headers["Content-Type"], body = "application/json", json_module.dumps(json)
    if parts.scheme == "https":
        connection = http.client.HTTPSConnection(parts.netloc, timeout=timeout, context=tls)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=timeout)
    try:
        connection.request(method, parts._replace(scheme="", netloc="").geturl(), body, headers)
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read().decode())
    finally:
        connection.close()
