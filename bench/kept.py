"""A benchmark of requests on persistent connections to ARC CE and to gramway, with one client."""

import http.client
import json
import ssl
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bench.rig import Rig, await_idle, interleave
from bench.table import RATE, Row
from lab.arc import arc_site
from lab.network import inside

CONNECTIONS, JOBS, QUERIES, RUNS = 8, 200, 4000, 3

_RSL = "&(executable=/bin/true)"


@dataclass(frozen=True)
class _Request:
    path: str
    body: str | None = None
    content_type: str = "application/json"
    token: str = ""

    def send(self, connection: http.client.HTTPSConnection) -> Any:
        headers = {"Accept": "application/json", "Content-Type": self.content_type}
        headers |= {"Authorization": f"Bearer {self.token}"} if self.token else {}
        connection.request("POST" if self.body else "GET", self.path, self.body, headers)
        response = connection.getresponse()
        text = response.read()
        if response.status >= 300 or b'"status-code":"5' in text:  # ARC's error is in the body.
            raise SystemExit(f"A request was refused: {text!r}")
        return json.loads(text)


def kept(rig: Rig) -> Iterator[Row]:
    environment = rig.site.environment()
    ours = partial(
        _connect,
        rig.site.contact.port,
        Path(environment["X509_USER_PROXY"]),
        environment["X509_CERT_DIR"],
    )
    without_proxy = partial(_connect, rig.site.contact.port, None, environment["X509_CERT_DIR"])
    token = rig.issuer.token(f"https://{rig.site.address}")
    job = rig.library.submit(_RSL)  # This also delegates a proxy.
    job.wait()
    statuses, accepted, by_token = (list[list[float]]() for _ in range(3))
    for _ in range(RUNS):
        # Start a new ARC each time, since it needs a minute to run the jobs that it has accepted.
        with arc_site() as arc:

            def theirs() -> http.client.HTTPSConnection:
                with inside(arc.namespace):
                    return _connect(443, arc.proxy, str(arc.ca.with_name("certificates")))

            submit = _Request("/arex/rest/1.0/jobs?action=new", _RSL, "application/rsl")
            with closing(theirs()) as connection:
                job_ids = json.dumps({"job": {"id": submit.send(connection)["job"]["id"]}})
            status = _Request("/arex/rest/1.0/jobs?action=status", job_ids)
            await_idle()
            figures = interleave(
                1,
                partial(_rate, theirs, status, QUERIES),
                partial(_rate, ours, _Request(f"/v1/jobs/{job.id}"), QUERIES),
            )
            statuses.append([values[0] for values in figures])
            at_arc = _rate(theirs, submit, JOBS)
        await_idle()
        submit = _Request("/v1/jobs", json.dumps({"rsl": _RSL}))
        accepted.append([at_arc, _rate(ours, submit, JOBS)])
        await_idle()
        by_token.append([at_arc, _rate(without_proxy, replace(submit, token=token), JOBS)])
    await_idle()
    works = {
        "Jobs accepted": (accepted, 1.5),
        "Jobs accepted by token": (by_token, 1.5),
        "Status queries": (statuses, 1),
    }
    for work, (runs, target) in works.items():
        peers, own = zip(*runs, strict=True)
        yield Row(
            f"{work}, {CONNECTIONS} kept connections", peers, own, target, unit=RATE, peer="ARC CE"
        )


def _connect(port: int, proxy: Path | None, trust_folder: str) -> http.client.HTTPSConnection:
    context = ssl.create_default_context(capath=trust_folder)
    if proxy:
        context.load_cert_chain(proxy)
    context.set_alpn_protocols(["http/1.1"])
    connection = http.client.HTTPSConnection("localhost", port, context=context)
    connection.connect()
    return connection


def _rate(
    connect: Callable[[], http.client.HTTPSConnection], request: _Request, count: int
) -> float:
    def repeat(connection: http.client.HTTPSConnection) -> None:
        with closing(connection):
            for _ in range(count // CONNECTIONS):
                request.send(connection)

    connections = [connect() for _ in range(CONNECTIONS)]
    with ThreadPoolExecutor(CONNECTIONS) as threads:
        start = time.perf_counter()
        list(threads.map(repeat, connections))
        return count / (time.perf_counter() - start)
