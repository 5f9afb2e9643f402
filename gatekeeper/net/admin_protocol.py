"""The admin socket's address and protocol: a request and its reply are each one line of JSON.

The socket is in the state folder, so only accounts that can change the store can connect.
"""

from common import linux


def socket_path(state_folder: int) -> str:
    """Return the socket's address, given a descriptor of the state folder.

    The folder's own path may be too long for the address of a socket.
    """
    return f"{linux.descriptor_path(state_folder)}/admin.socket"
