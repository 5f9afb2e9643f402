"""The token for storage that a request names. It is sent beside the request, and never in it."""

from pathlib import Path

from gram.attributes import plain_texts
from gram.errors import Code, GramError
from gsi.errors import GsiError
from gsi.tokens import read_token
from rsl.tree import Request, relations


def token_files(request: Request) -> list[Path]:
    """Return the local files that the attribute `storage_token` names, in any subjob."""
    named = (item for item in relations(request) if item.name == "storagetoken")
    texts = [plain_texts(item.values) or [] for item in named]
    if any(len(names) != 1 for names in texts):
        raise GramError(Code.BAD_OTHER_ATTRIBUTE, "storage_token takes the name of one local file")
    return sorted({Path(name) for (name,) in texts})


def storage_token_of(request: Request) -> str:
    """Return the token that a request is to be sent with, or "". Raises `GramError`."""
    if len(files := token_files(request)) > 1:
        raise GramError(Code.BAD_OTHER_ATTRIBUTE, "a request can have only one storage_token")
    return read_storage_token(files[0]) if files else ""


def read_storage_token(path: Path) -> str:
    try:
        if token := read_token(path.expanduser()):
            return token
    except GsiError as error:
        raise GramError(Code.BAD_OTHER_ATTRIBUTE, str(error)) from None
    raise GramError(Code.BAD_OTHER_ATTRIBUTE, f"{path} is empty; put the storage token there")
