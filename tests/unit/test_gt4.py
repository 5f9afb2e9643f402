"""GT4's XML job descriptions."""

import pytest

from gram.request_text import contact_in, is_submit_file, parse_request
from rsl.printer import unparse
from support.processes import run

WHOLE = """<?xml version="1.0" encoding="UTF-8"?>
<!-- a comment -->
<job xmlns:wsa="http://schemas.xmlsoap.org/ws/2004/03/addressing" xmlns:gram="urn:g">
  <factoryEndpoint>
    <wsa:Address>
      https://ce.example.org:8443/wsrf/services/ManagedJobFactoryService
    </wsa:Address>
    <wsa:ReferenceProperties><gram:ResourceID>PBS</gram:ResourceID></wsa:ReferenceProperties>
  </factoryEndpoint>
  <executable>sim</executable>
  <directory>${GLOBUS_USER_HOME}/run</directory>
  <argument> a &amp; b </argument>
  <argument/>
  <argument><![CDATA[${X} $(Y) <"]]></argument>
  <environment><name>WHO</name><value>${GLOBUS_USER_NAME}</value></environment>
  <maxWallTime>10</maxWallTime>
  <holdState>StageOut</holdState>
  <fileStageIn><transfer>
    <sourceUrl>gsiftp://store.example.org/in</sourceUrl>
    <destinationUrl>file:///${GLOBUS_USER_HOME}/run/a%20b</destinationUrl>
  </transfer></fileStageIn>
  <fileCleanUp><deletion><file>file:///tmp/x</file></deletion></fileCleanUp>
  <extensions><email_address>ada@example.org</email_address></extensions>
</job>
"""


def test_each_element_is_translated_to_rsl():
    assert unparse(parse_request(WHOLE)) == (
        "&(executable=sim)(directory=$(HOME) # /run)(max_wall_time=10)"
        '(arguments=" a & b " "" "${X} $(Y) <""")(environment=(WHO $(LOGNAME)))'
        '(hold_state=stage-out)(file_stage_in=(gsiftp://store.example.org/in $(HOME) # "/run/a b"))'
        "(file_clean_up=/tmp/x)(email_address=ada@example.org)"
    )
    assert contact_in(WHOLE) == "ce.example.org/jobmanager-pbs"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE job [<!ENTITY a "b">]><job>&a;</job>', "no DOCTYPE and no entities"),
        ('<!DOCTYPE job SYSTEM "file:///dev/zero"><job/>', "no DOCTYPE and no entities"),
        ("<?xml encoding='latin-1'?><job>\udce9</job>", "1:32: the XML is not UTF-8 text; save it"),
        ("<job><executable>&a;</executable></job>", "1:18: the XML is malformed (undefined entity"),
        ("\n<job>\r\n <exectuable/></job>", "3:2: <exectuable> is not supported in <job>; did you"),
        ("<job><count>1</count><count>2</count></job>", "given twice"),
        ("<job><stdin>${GLOBUS_USER_HOM}</stdin></job>", 'did you mean "GLOBUS_USER_HOME"'),
        ("<job><holdState>Active</holdState></job>", "takes StageIn, Pending"),
        ("<job>/bin/date</job>", "holds the text"),
        ("<jobs/>", "start with <job> or <multiJob>"),
        ("<multiJob/>", "has no <job>"),
        ("<job>" * 100_000, "nests deeper"),
        ("<job>" + " " * (1 << 20), "longer than 1 MiB"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_xml_gets_a_position_and_a_hint(text, message):
    done = run("gramway", "rsl", "-", input=text)
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("executable = a\nqueue", True),
        ("+A = 1\r  QUEUE 3\r", True),
        ("queue x in (a=b)", True),
        ("queue = short", False),
        ("queue\n = short", False),
        ('&(arguments="\nqueue\n")', False),
        ("<job>\nqueue\n</job>", False),
    ],
)
def test_a_submit_file_is_distinguished_from_rsl_and_xml(text, expected):
    assert is_submit_file(text) == expected
