"""The launcher: the only long-lived process of a site that runs as root.

`gramway serve` becomes the launcher, so systemd or the admin starts it. It is root only on a shared
site. It checks the site's files, starts the gatekeeper under the account `gramway`, and forks each
job manager under the job's account. `protocol.py` lists all that the gatekeeper may ask of it.
If it is killed, the gatekeeper and the managers exit, and jobs keep running.

This code from other folders also runs as root:

- `gramway/_cli` parses the command line of `gramway serve`.
- `gatekeeper/config` reads gramway.toml and the files that it names. It parses the admin's RSL
  defaults, and checks the syntax of shell code and plugins without running them.
- `gsi/gridmap.py` parses the grid-mapfile, `gatekeeper/store/store_file.py` tests whether the
  store's files exist, and `gatekeeper/logs.py` writes the log. They and the launcher use small
  helpers from the lower packages.
- `jobmanager` and all that it needs are imported before any fork. `jobmanager.process.preload`
  runs as root, but a manager starts only after it has given up root.
- On SIGHUP the launcher starts `gatekeeper/admin/reload.py` as a short-lived process, which is root
  too. It reads the host's key and certificate, asks the gatekeeper to reload, and writes to the
  audit log. The launcher names that module, but does not import it.
"""
