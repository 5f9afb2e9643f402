"""`gramway cache`."""

from argparse import Namespace
from datetime import datetime

from clients.terminal.command import complain
from gram.errors import Code, GramError
from gram.moved import amount
from gramway._cli.display import columns
from gramway._cli.naming import Namer, exits_with_gram_code, print_json


@exits_with_gram_code
def cache(given: Namespace) -> int:
    clears, api = given.action == "clear", Namer(given).api()
    if given.url and not clears:
        raise GramError(Code.BAD_GASS_CACHE, "only clear takes a URL")
    where = {"account": api.site.service.partition("@")[2] or None, "folder": given.folder}
    answer = api.ask("DELETE" if clears else "GET", "/cache", url=given.url, **where)
    entries = answer["entries"]
    if given.json:
        print_json(answer)
    elif clears:
        print(f"Removed {answer['removed']} file(s); {len(entries)} in use or named are left.")
    else:
        rows = [
            [
                amount(each["size"]),
                f"{datetime.fromisoformat(each['used']).astimezone():%Y-%m-%d %H:%M}",
                str(each["jobs"]),
                each["url"],
            ]
            for each in entries
        ]
        print(columns([["SIZE", "LAST USED", "JOBS", "URL"], *rows]) if rows else "No files.")
        total = sum(each["size"] for each in entries)
        print(f"{amount(total)} in all; the limit is {amount(answer['limit'])}.")
    if given.url and not answer["removed"]:
        complain("gramway: nothing has that URL, or a job is using it; see `gramway cache`")
        return 1
    return 0
