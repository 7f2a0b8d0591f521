"""Making keys and X.509 certificates."""

import datetime
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from astraray.errors import InvalidInput
from astraray.folders import write_private
from astraray.tls import Identity

Key = ec.EllipticCurvePrivateKey
_LIFETIME = datetime.timedelta(days=3650)
_CLOCK_SKEW = datetime.timedelta(days=1)


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: Key) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def public_pem(key: Key) -> bytes:
    return key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def load_key(pem: bytes) -> Key:
    key = serialization.load_pem_private_key(pem, None)
    assert isinstance(key, Key)
    return key


def load_public_key(pem: bytes) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_pem_public_key(pem)
    except ValueError:
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InvalidInput("the public key must be an elliptic-curve key in PEM")
    return key


@dataclass(frozen=True)
class Authority:
    key: Key
    certificate: x509.Certificate

    @classmethod
    def create(cls, name: str, key: Key) -> "Authority":
        signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        builder = (
            _builder(name, _subject(name), key.public_key())
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signs_certificates, critical=True)
        )
        return cls(key, builder.sign(key, hashes.SHA256()))

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    def sign(self, public_key: ec.EllipticCurvePublicKey, names: Sequence[str]) -> bytes:
        """Certify a key for both ends of a link. The first name says who holds it; the others are its hosts."""
        usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        builder = (
            _builder(names[0], self.certificate.subject, public_key)
            .add_extension(x509.SubjectAlternativeName(map(_general_name, dict.fromkeys(names))), critical=False)
            .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()), critical=False)
        )
        return builder.sign(self.key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    def issue(self, identity: Identity, names: Sequence[str]) -> Identity:
        """Write a new key and its certificate."""
        key = new_key()
        save_identity(identity, self.pem, self.sign(key.public_key(), names), key)
        return identity


def save_identity(identity: Identity, ca: bytes, certificate: bytes, key: Key) -> None:
    write_private(identity.ca, ca)
    write_private(identity.key, key_pem(key))
    write_private(identity.certificate, certificate)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name[:64])])


def _builder(name: str, issuer: x509.Name, public_key: ec.EllipticCurvePublicKey) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer, _subject(name), public_key, x509.random_serial_number(), now - _CLOCK_SKEW, now + _LIFETIME
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
