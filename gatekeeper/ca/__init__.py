"""The site's own certificate authority (CA): its users, its record, and files of key pairs."""
