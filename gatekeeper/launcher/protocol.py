"""All that a gatekeeper can say to its launcher: a verb and its argument, in one packet."""

READY = "ready"
FORK_MANAGER = "fork-manager"  # ACCOUNT, with the socket on which the manager is to listen
CHECK_EXPIRY = "check-expiry"  # ACCOUNT, with a socket for the answer: OK, or else a reason
OPEN = "open"  # SETTING, with a socket for the answer: OK and a descriptor, or else a reason
RELOAD = "reload"  # with a socket for the answer: OK, and then it is replaced; or else a reason

OK = b"ok"

# The settings that name a file which only root may be able to read.
OPENABLE = ("host_key", "host_certificate", "grid_mapfile", "ban_list")

MAX_MESSAGE_BYTES = 4096
