"""GT4's XML job descriptions."""

from pathlib import Path

import pytest

from support.gram import refusal


def staging_job(site):
    url = "${GLOBUSRUN_GASS_URL}/./"
    return f"""<job><executable>/bin/sh</executable><directory>${{GLOBUS_SCRATCH_DIR}}</directory>
      <factoryEndpoint><Address>https://{site.address}/</Address></factoryEndpoint>
      <argument>-c</argument>
      <argument>tr a-z A-Z &lt;in >out; echo "${{GLOBUS_USER_HOME}}"</argument>
      <fileStageIn><transfer><sourceUrl>{url}in</sourceUrl>
        <destinationUrl>file:///${{GLOBUS_SCRATCH_DIR}}/in</destinationUrl></transfer></fileStageIn>
      <fileStageOut><transfer><sourceUrl>file:///${{GLOBUS_SCRATCH_DIR}}/out</sourceUrl>
        <destinationUrl>{url}out</destinationUrl></transfer></fileStageOut></job>"""


@pytest.mark.parametrize("command", [["gramway", "run"], ["globusrun", "-w"]])
def test_an_xml_job_runs_at_its_factory_endpoint_with_staging(site, command):
    Path("in").write_text("hello")
    Path("job.xml").write_text(staging_job(site))
    done = site.command(*command, "-f", "job.xml", env={"GRAMWAY_SITE": "localhost:1"})
    assert (done.stderr, done.stdout) == ("", f"{site.home}\n")
    assert Path("out").read_text() == "HELLO"


def test_the_library_and_the_site_both_accept_an_xml_job(site, client):
    held = "<job><executable>/bin/true</executable><holdState>Pending</holdState></job>"
    job = client.submit(held)
    assert job.release().state != "FAILED"
    assert job.wait().exit_code == 0
    assert site.finish("<job><executable>/bin/false</executable></job>").exit_code == 1
    assert refusal(site.submit, "<job><executable>a</executable><count>x</count></job>")[0] == 14


def test_a_multi_job_s_own_values_are_defaults_for_its_subjobs(site):
    subjobs = "<job><argument>one</argument></job><job/>"
    text = (
        f"<multiJob><executable>/bin/echo</executable><argument>all</argument>{subjobs}</multiJob>"
    )
    assert sorted(site.gramway("run", "-f", "-", input=text).stdout.split()) == ["all", "one"]
