"""The few things that fedcore takes from `cryptography`, which is imported on first use."""

import secrets

import numpy as np
from numpy.typing import NDArray

KEY_BYTES = 32
CHUNK = 1 << 14
"""Words to draw at a time: they stay in the processor's cache."""

Words = NDArray[np.uint64]

_NONCE_BYTES = 12
_ZEROS = memoryview(bytes(8 * CHUNK))


def new_key() -> bytes:
    return secrets.token_bytes(KEY_BYTES)


class Keystream:
    """AES-256 in counter mode, read as little-endian 64-bit words. Use each key for one stream."""

    def __init__(self, key: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int, scratch: bytearray | None = None) -> Words:
        """The next `count` words, at most `CHUNK`. They are a view of `scratch`, if it is given."""
        scratch = scratch or self.scratch(count)
        self._cipher.update_into(_ZEROS[: 8 * count], scratch)
        return np.frombuffer(scratch, "<u8", count)

    @staticmethod
    def scratch(count: int = CHUNK) -> bytearray:
        return bytearray(8 * count + 16)  # The library wants room for one more block.


def public_key(private: bytes) -> bytes:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def agree(private: bytes, public: bytes, purpose: bytes) -> bytes:
    """The key that two parties share for one purpose. A bad public key raises `ValueError`."""
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    peer = X25519PublicKey.from_public_bytes(public)
    shared = X25519PrivateKey.from_private_bytes(private).exchange(peer)
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=b"fedcore 1 " + purpose).derive(shared)


def encrypt(key: bytes, plain: bytes, label: bytes) -> bytes:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, plain, label)


def decrypt(key: bytes, sealed: bytes, label: bytes) -> bytes | None:
    """None unless `sealed` was made with this key and label, and is unchanged."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    try:
        return AESGCM(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], label)
    except (InvalidTag, ValueError):
        return None
