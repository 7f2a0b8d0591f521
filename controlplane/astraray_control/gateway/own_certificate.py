"""The operator's own certificate for a gateway, which follows its files as they are renewed."""

import asyncio
import datetime
import logging
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from astraray import tls
from astraray.certificates import renew_identity
from astraray.errors import InvalidInput
from astraray.folders import write_private

log = logging.getLogger(__name__)
_LOOK_EVERY = 2
_PEM = serialization.Encoding.PEM


def checked_pair(certificate: Path, key: Path) -> tuple[bytes, bytes]:
    """Return the chain and its key as clean PEM, or say what is wrong with them."""
    try:
        chain_text, key_text = certificate.read_bytes(), key.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {error.filename}: {error.strerror}") from None
    try:
        chain = x509.load_pem_x509_certificates(chain_text)
    except ValueError:
        raise InvalidInput(f"{certificate} holds no certificate in PEM") from None
    try:
        private = serialization.load_pem_private_key(key_text, None)
    except TypeError:
        raise InvalidInput(f"{key} has a passphrase; save it without one, with `openssl pkey`") from None
    except (ValueError, UnsupportedAlgorithm):
        raise InvalidInput(f"{key} holds no private key in PEM") from None
    if chain[0].public_key() != private.public_key():
        raise InvalidInput(f"{key} is not the key of the first certificate in {certificate}")
    if (end := chain[0].not_valid_after_utc) < datetime.datetime.now(datetime.UTC):
        raise InvalidInput(f"the certificate in {certificate} expired on {end:%Y-%m-%d}")
    clean_key = private.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return b"".join(link.public_bytes(_PEM) for link in chain), clean_key


class OwnCertificate:
    """It serves from a checked copy, so files that are half replaced, or wrong, do no harm."""

    def __init__(self, certificate: Path, key: Path, folder: Path) -> None:
        self._files = certificate, key
        self._pair = b"", b""
        self._texts: list[bytes] = []
        self.identity = tls.Identity.at(folder)
        self._take(checked_pair(certificate, key))

    async def follow(self) -> None:
        said = ""
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            try:
                if (pair := await asyncio.to_thread(self._changed)) and pair != self._pair:
                    self._take(pair)
                    log.info("now serving the new certificate in %s", self._files[0])
                said = ""
            except (InvalidInput, OSError) as error:
                if str(error) != said:
                    log.warning("keeping the certificate that it has: %s", said := str(error))

    def _changed(self) -> tuple[bytes, bytes] | None:
        """Checking an RSA key is slow, so files that are as they were are not checked again."""
        texts = [file.read_bytes() for file in self._files]
        if texts == self._texts:
            return None
        self._texts = texts
        return checked_pair(*self._files)

    def _take(self, pair: tuple[bytes, bytes]) -> None:
        trial = self.identity.ca.with_name("trial.pem")
        write_private(trial, b"".join(pair))
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(trial)
        except ssl.SSLError as error:
            raise InvalidInput(f"TLS will not use the certificate in {self._files[0]}: {error.reason}") from None
        finally:
            trial.unlink()
        write_private(self.identity.key, pair[1])
        renew_identity(self.identity, pair[0])
        self._pair = pair


class Https:
    """TLS 1.2 or later, for any client. Each certificate gets a new context, since one keeps a key of each type."""

    def __init__(self, identity: tls.Identity) -> None:
        identity.lend(self)
        self.context = self._latest
        self.context.sni_callback = lambda connection, *_: setattr(connection, "context", self._latest)

    def load_cert_chain(self, certfile: Path, keyfile: Path) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.load_cert_chain(certfile, keyfile)
        self._latest = context
