"""The requests that the gatekeeper can send to the launcher: a verb and an argument in a packet."""

# Each request but READY comes with a socket. The reply on it is OK or an error message.
READY = "ready"  # The gatekeeper is listening.
FORK_MANAGER = "fork-manager"  # Takes an account. There is no reply: the manager gets the socket.
CHECK_EXPIRY = "check-expiry"  # Takes an account.
CHECK_EMPTY = "check-empty"  # Takes an account of a pool.
MARK_AS_LEASED = "mark-as-leased"  # Takes an account of a pool.
OPEN = "open"  # Takes the name of a setting. OK comes with a descriptor of the file.
RELOAD = "reload"  # After OK, the launcher replaces the gatekeeper.

OK = b"ok"

# The settings whose files the launcher will open, since they may be readable by root alone.
OPENABLE = ("host_key", "host_certificate", "grid_mapfile", "ban_list")

MAX_MESSAGE_BYTES = 4096
