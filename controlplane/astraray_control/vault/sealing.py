"""AES-256-GCM. A sealed value opens only under the id that it was sealed for, so it can't be moved to another app."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from astraray_control.model.secrets import Secret

_NONCE = 12
_BLOCK = 64


def seal(key: bytes, id: str, value: str) -> bytes:
    """No value holds a NUL, so those pad it, and hide its exact length."""
    nonce, plain = os.urandom(_NONCE), value.encode()
    return nonce + AESGCM(key).encrypt(nonce, plain + bytes(-len(plain) % _BLOCK), id.encode())


def unseal(key: bytes, secret: Secret) -> str | None:
    """Return None if it was altered, or sealed with another key."""
    try:
        plain = AESGCM(key).decrypt(secret.sealed[:_NONCE], secret.sealed[_NONCE:], secret.id.encode())
    except (InvalidTag, ValueError):
        return None
    return plain.rstrip(b"\0").decode()
