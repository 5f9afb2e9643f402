"""The files that a user's commands share with the site behind an `ssh://` address.

They are in one folder for each address, `~/.local/state/gramway/ssh/NAME`:

    site/          an ordinary personal site, whose gramway.toml is rewritten at each start
    cluster.json   what the cluster has said about itself
    control        the socket of the SSH login
    start.lock     held by a command while it starts the site
    running.json   the site's port and process, locked for as long as the site runs
    open-jobs      exists while any job still needs the cluster
    log            the site's log
"""

FORMAT = 1  # of the two JSON files

SITE, CLUSTER, RUNNING = "site", "cluster.json", "running.json"
START_LOCK, OPEN_JOBS, LOG = "start.lock", "open-jobs", "log"
CERTIFICATE, KEY = "site/users/user/usercert.pem", "site/users/user/userkey.pem"
TRUST_FOLDER = "site/certificates"
