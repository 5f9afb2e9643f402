"""What both ends of the admin's socket share. A request and its reply are each a line of JSON.

The socket is in the state folder, so only those who could change the store can reach it.
"""

from common import linux


def socket_path(state_folder: int) -> str:
    """Return the socket's address, given a descriptor of the state folder.

    The folder's own path may be too long for the address of a socket.
    """
    return f"{linux.descriptor_path(state_folder)}/admin.socket"
