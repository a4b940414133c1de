"""What a token may look like, its digest, and the file that lists digests."""

import hashlib
import re
from pathlib import Path

from msgspec import MsgspecError, Struct, json

from fedcore.errors import InvalidInput, NewerFormat


class TokenFile(Struct, frozen=True, kw_only=True):
    format: int = 1
    sites: dict[str, str | None] = {}
    """Each site's digest, or None once it is revoked."""
    watch: str | None = None

    @classmethod
    def read(cls, path: Path) -> "TokenFile":
        try:
            found = json.decode(path.read_bytes(), type=cls)
        except (OSError, MsgspecError) as error:
            raise InvalidInput(
                f"{path} is not a token file ({error}). Make one with `fedcore credentials`."
            ) from None
        if found.format > 1:
            raise NewerFormat(f"{path} has format {found.format}. Upgrade fedcore to read it.")
        return found


def digest_of(token: str) -> str:
    return "sha256:" + hashlib.sha256(token.encode(errors="replace")).hexdigest()


def check_token(token: object, whose: str) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,512}", token):
        raise InvalidInput(
            f"{whose} must be 1 to 512 ASCII characters without spaces. "
            "Make one with secrets.token_urlsafe()."
        )
    return token
