"""The `gramway cache` command, which lists or clears a user's files in a site's cache."""

from argparse import Namespace
from datetime import datetime

from gram.errors import Code, GramError
from gram.moved import format_bytes
from gramway._cli import display
from gramway._cli.flags import JSON, SITE, flag
from gramway._cli.lookup import JobFinder
from gramway._cli.reporting import client_command, print_json, warn

_HEADING = ["SIZE", "LAST USED", "JOBS", "URL"]


@client_command(
    "clear",
    SITE,
    JSON,
    flag(
        "[list|clear]",
        "what to do (default: list)",
        dest="action",
        choices=["list", "clear"],
        default="list",
    ),
    flag("[URL]", "the URL to clear (default: all downloaded files)"),
    flag("--folder DIR", "use the cache folder that jobs named with gass_cache"),
)
def cache(args: Namespace) -> int:
    clears, api = args.action == "clear", JobFinder(args).api()
    if args.url and not clears:
        raise GramError(Code.BAD_GASS_CACHE, "only clear takes a URL")
    query = {"account": api.site.service.partition("@")[2] or None, "folder": args.folder}
    reply = api.call("DELETE" if clears else "GET", "/cache", url=args.url, **query)
    entries = reply["entries"]
    if args.json:
        print_json(reply)
    elif clears:
        print(f"Removed {reply['removed']} file(s); kept {len(entries)} that are in use or named.")
    else:
        rows = [
            [
                format_bytes(entry["size"]),
                f"{datetime.fromisoformat(entry['used']).astimezone():%Y-%m-%d %H:%M}",
                str(entry["jobs"]),
                entry["url"],
            ]
            for entry in entries
        ]
        print(display.columns([_HEADING, *rows]) if rows else "No files.")
        total = sum(entry["size"] for entry in entries)
        print(f"{format_bytes(total)} in all; the limit is {format_bytes(reply['limit'])}.")
    if args.url and not reply["removed"]:
        warn("no cached file has that URL, or a job is using it; see `gramway cache`")
        return 1
    return 0
