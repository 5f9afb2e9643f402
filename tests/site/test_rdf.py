"""Sites' descriptions as JSON-LD, which rdflib reads and queries."""

import json
from pathlib import Path

import pytest
from rdflib import Graph, Literal, Namespace, URIRef

from clients.broker.ranking import Broker, BrokerRequest
from clients.transport.user import User
from gram.contacts import ServiceContact
from gram.errors import GramError
from gram.json_ld import JSON_LD, as_json_ld
from gram.request_text import parse_request
from support.clusters import section
from support.fakes import FakeAdapter
from support.harness import Harness
from support.manual import examples

# rdflib's parser of JSON-LD uses a class that rdflib has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:ConjunctiveGraph is deprecated")

GLUE = Namespace("http://schemas.ogf.org/glue/2009/03/spec_2.0_r1#")
FACT = Namespace("urn:gramway:fact:")
ODD_NAME = 'a<b>"ü#/%'
QUEUES = {
    "east": [
        "name=short is_default=yes free_slots=60 memory=4000 max_wall_time=60 max_count=8",
        "name=long free_slots=32 memory=4000 max_wall_time=600 max_count=8",
    ],
    "west": [
        "name=wide is_default=yes free_slots=40 memory=8000 max_wall_time=60",
        f"name={ODD_NAME} free_slots=8 memory=64000",
    ],
}
FACTS = {
    "east": 'software = ["blast", "gromacs"]\nhas-java = true\nbits = 64\nprice = 0.5\n'
    'rack = "12"\nowner = "glue:Name"\n',
    "west": 'software = ["blast", "namd"]\n',
}


@pytest.fixture(scope="module")
def east(tmp_path_factory):
    """Serve two sites with two queues each, and yield the first. Its `index` lists both."""
    top = tmp_path_factory.mktemp("rdf")

    def make_site(name):
        adapter = FakeAdapter(top / f"{name}-adapter")
        lines = (f"echo '{queue} total_slots=64 waiting_jobs=0'" for queue in QUEUES[name])
        adapter.on("describe", "\n".join(lines))
        service = section("batch", adapter=str(adapter.path))
        return Harness(top / name, sections=f"{service}[facts]\n{FACTS[name]}")

    east, west = map(make_site, QUEUES)
    west.let_in(east), east.let_in(west)
    east.index = top / "index"
    east.index.write_text(f"east {east.address}\nwest {west.address}\n")
    with east, west:
        for site in east, west:  # A busy host may need longer than a command waits.
            site.https().get("/info", params={"seconds": 60}).raise_for_status()
        yield east
    east.check_log(), west.check_log()


def graph_of(text):
    return Graph().parse(data=text, format="json-ld")


def printed_graph(site, *names):
    return graph_of(site.gramway("info", "--rdf", "--index", site.index, *names, check=True).stdout)


def test_the_manual_s_query_picks_the_queue_that_the_broker_picks(east, monkeypatch):
    for name, value in (east.environment() | {"GRAMWAY_INDEX": str(east.index)}).items():
        monkeypatch.setenv(name, value)
    graph, (query,) = printed_graph(east), examples("broker.md", "sparql")
    broker = Broker(User.from_environment(), None)
    for count, minutes, memory, software, expected in [
        (4, 60, 2000, "blast", "short"),
        (4, 61, 2000, "blast", "long"),
        (9, 60, 100, "blast", "wide"),
        (1, 60, 4001, "blast", "wide"),
        (1, 60, 2000, "namd", "wide"),
        (1, 601, 2000, "blast", ODD_NAME),
        (1, 60, 8001, "blast", ODD_NAME),
        (1, 601, 2000, "gromacs", None),
    ]:
        rows = graph.query(
            query.replace('4 90 2000 "blast"', f'{count} {minutes} {memory} "{software}"')
        )
        needs = f"(count={count})(max_wall_time={minutes})(memory>={memory})(software={software})"
        request = BrokerRequest(parse_request(f"&(executable=/bin/true){needs}"))
        if expected is None:
            with pytest.raises(GramError, match="no site can run the job"):
                broker.choices(request)
            assert list(rows) == []
            continue
        choice = broker.choices(request)[0]
        broker.count(choice, -1)
        assert choice.offer.queue.name == expected, needs
        assert [tuple(map(str, row)) for row in rows] == [(str(choice.contact), expected)], needs


def test_the_command_and_the_server_give_the_same_graph(east):
    served = graph_of(east.https().get("/info", headers={"Accept": JSON_LD}).text)
    assert (None, GLUE.MaxWallTime, Literal(3600)) in served
    assert set(printed_graph(east, "east")) == set(served)
    one_service = set(printed_graph(east, "east/batch"))
    assert set() < one_service < set(served)


@pytest.mark.parametrize(
    ("host", "name"),
    [("Alias:7", "alias:7"), ("alias", "alias:443"), ("[::1]", "[::1]:443"), ("<a b>", None)],
)
def test_the_server_names_the_site_as_the_request_does(east, host, name):
    response = east.https().get("/info", headers={"Accept": JSON_LD, "Host": host})
    assert list(graph_of(response.text).objects(None, GLUE.Name)) == [Literal(name or east.address)]


def test_facts_keep_their_types_and_names_are_escaped(east):
    graph = printed_graph(east)
    service = URIRef(f"urn:gramway:{east.address}:batch")
    facts = {"has_java": True, "bits": 64, "price": 0.5, "rack": "12", "owner": "glue:Name"}
    for name, value in facts.items():
        assert graph.value(service, FACT[name]) == Literal(value)
    share = graph.value(None, GLUE.MappingQueue, Literal(ODD_NAME))
    assert share.endswith(":batch:queue:a%3Cb%3E%22%C3%BC%23%2F%25")


@pytest.mark.parametrize(
    ("accept", "is_json_ld"),
    [
        (None, False),
        ("*/*", False),
        ("text/html", False),
        ("nonsense", False),
        ("application/ld+json, application/json", False),
        ("application/ld+json;q=0", False),
        ("application/ld+json;q=0.5, */*", False),
        ("application/ld+json" + ";" * 3000, False),
        ("Application/LD+JSON", True),
        ("application/ld+json, */*", True),
        ("application/json;q=0.8, application/ld+json;q=0.9", True),
        ('application/ld+json;profile="http://www.w3.org/ns/json-ld#compacted"', True),
    ],
    ids=lambda value: str(value)[:50],
)
def test_the_accept_header_chooses_the_format(east, accept, is_json_ld):
    response = east.https().get("/info", headers={"Accept": accept})
    assert response.headers["Content-Type"] == (JSON_LD if is_json_ld else "application/json")
    assert ("@graph" in response.json(), response.headers["Vary"]) == (is_json_ld, "Accept")


@pytest.mark.parametrize(
    ("contact", "url"),
    [
        ("hpc", "https://hpc:2119/jobmanager-fork"),
        ("ssh://ada@hpc", "ssh://ada@hpc/jobmanager-fork"),
    ],
)
def test_the_url_of_a_service_has_the_scheme_of_its_site(east, contact, url):
    info = east.https().get("/info").json()
    graph = graph_of(json.dumps(as_json_ld([(ServiceContact.parse(contact), info)])))
    assert url in map(str, graph.objects(None, GLUE.URL))


def test_odd_values_in_a_site_s_reply_stay_text(east):
    info = east.https().get("/info").json()
    nested = {"@context": Path("missing").absolute().as_uri()}
    info["version"] = nested
    facts = {"@context": "x", "a b": 1, "total_slots": "many"}
    info["services"][0] |= {"facts": facts, "attributes": [nested]}
    graph = graph_of(json.dumps(as_json_ld([(ServiceContact("site"), info)])))
    assert (None, GLUE.ImplementationVersion, Literal(str(nested))) in graph
    assert {FACT["%40context"], FACT["a%20b"]} <= set(graph.predicates())
