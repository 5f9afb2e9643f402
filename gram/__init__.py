"""The types of the GRAM protocol: states, errors, contacts and messages. Internal to gramway."""

VERSION = "0.1.0"
