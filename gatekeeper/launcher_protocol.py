"""What a gatekeeper can say to its launcher: a verb, a blank and an argument, in one packet."""

READY = "ready"  # CONTACT
FORK_MANAGER = "fork-manager"  # ACCOUNT, with the socket on which the manager is to listen

MAX_MESSAGE_BYTES = 1024
