"""The GRAM protocol's vocabulary: states, errors, contacts, messages. Internal to gramway."""

VERSION = "0.1.0"
