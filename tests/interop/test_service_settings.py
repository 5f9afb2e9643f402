"""Services that use stock Globus's RVF files and Perl modules."""

from pathlib import Path

from support.clusters import section, until_reason
from support.rsl import sh
from support.services import settings, show


def test_the_rvf_files_of_stock_globus_are_read(stock_clients):
    files = sorted(map(str, Path("/usr/share/globus/globus_gram_job_manager").glob("*.rvf")))
    rules = settings(section("it", adapter="fork", rvf=files)).policies["it"].rules
    assert (rules["executable"].is_required, "mpi" in rules["jobtype"].choices) == (True, True)
    assert show("").returncode == 0


def test_a_site_s_own_perl_module_gets_the_request(new_site, tmp_path, stock_clients):
    (folder := tmp_path / "Globus/GRAM/JobManager").mkdir(parents=True)
    (folder / "ours.pm").write_text(
        "use Globus::GRAM::JobManager; package Globus::GRAM::JobManager::ours;\n"
        "@ISA = ('Globus::GRAM::JobManager');\n"
        "sub submit { my $d = $_[0]{JobDescription};\n"
        "  $_[0]->respond({GT3_FAILURE_MESSAGE => join ' ', $d->queue, $d->max_wall_time,"
        " $d->cpu_model}); Globus::GRAM::Error::INVALID_QUEUE }\n1;\n"
    )
    Path("ours.rvf").write_text("Attribute: cpu_model")
    more = {"command_environment": {"PERL5LIB": str(tmp_path)}, "rvf": str(tmp_path / "ours.rvf")}
    site = new_site(
        sections=section("it", adapter="perl:ours", **more) + section("no", adapter="perl:no")
    )
    status = site.finish(sh("true", "(queue=q)(max_time=10)(cpumodel=old)"), service="it")
    assert status.reason == "the scheduler refused the job: q 10 old"
    until_reason(site.submit(sh("true"), service="no"), "the Perl module no died")
