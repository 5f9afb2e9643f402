"""The job record, its state changes, and the messages between gatekeeper and manager."""
