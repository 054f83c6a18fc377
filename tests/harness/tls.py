"""A private certificate authority."""

import datetime
import ipaddress
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from . import jose
from .process import scratch


class Authority:
    """Its files can be read by the server's user."""

    def __init__(self):
        self.dir, self._key = scratch("ca"), jose.Key()
        self.ca_file = self._sign("ca", self._key, x509.BasicConstraints(True, None))

    def issue(self, name="localhost"):
        """The paths of a certificate for `name` and 127.0.0.1, and of its key."""
        key, key_file = jose.Key(), self.dir / f"{name}.key"
        key_file.write_text(key.pem)
        names = [x509.DNSName(name), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        return self._sign(name, key, x509.SubjectAlternativeName(names)), str(key_file)

    def client_context(self):
        return ssl.create_default_context(cafile=self.ca_file)

    def _sign(self, name, key, extension):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        certificate = (
            x509.CertificateBuilder()
            .issuer_name(x509.Name.from_rfc4514_string("CN=ca"))
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .public_key(key.private.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - day)
            .not_valid_after(now + day)
            .add_extension(extension, critical=False)
            .sign(self._key.private, hashes.SHA256())
        )
        path = self.dir / f"{name}.crt"
        path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        return str(path)
