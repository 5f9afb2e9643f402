"""Commands and SFTP on another host, through the sessions of one SSH login."""
