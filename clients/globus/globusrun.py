"""globusrun: submit a request written in RSL, or act on a job."""

import signal
from argparse import Namespace

from clients.broker.placement import places_for
from clients.globus.reporting import print_status, run_job, submission_failed
from clients.jobs.file_grants import FileAccess
from clients.jobs.https_job import open_job
from clients.jobs.submission import RunOptions, Until
from clients.terminal.command import GlobusFlagParser, UsageError, print_error
from clients.terminal.exit_status import as_exit_status
from clients.transport import gram_client
from clients.transport.https_client import check_access
from clients.transport.index import contact_named, has_index
from clients.transport.user import User
from gram.contacts import JobContact, ServiceContact
from gram.errors import GramError
from gram.request_text import contact_in, parse
from gram.states import Signal
from gsi.errors import GsiError
from rsl.errors import RslError
from rsl.source import SourceText
from rsl.tree import Relation, is_multi

_NO_CREDENTIAL, _BAD_SYNTAX = 254, 255


def _flags() -> GlobusFlagParser:
    flags = GlobusFlagParser(
        "Submit a job described in RSL, and exit with its status.",
        "globusrun -o -r site.example.org '&(executable=/bin/date)'",
    )
    flags.add_argument("rsl", nargs="?", metavar="RSL", help="the request, unless you use -f")
    flags.option("-r", "-resource", metavar="CONTACT", help_text="host[:port][/service][:subject]")
    flags.option("-f", "-file", metavar="FILE", help_text="read the request from a file")
    flags.switch("-q", "-quiet", help_text="do not report the job's states")
    flags.switch("-o", "-output-enable", help_text="show the job's stdout and stderr; implies -q")
    flags.switch("-s", "-server", help_text="like -o; the site can read $(GLOBUSRUN_GASS_URL)/path")
    flags.switch("-w", "-write-allow", help_text="like -s; the site can also write those files")
    flags.switch("-b", "-batch", help_text="print the job's contact, and exit once it is staged in")
    flags.switch("-F", "-fast-batch", help_text="like -b, but wait only if files are served")
    flags.switch("-n", "-no-interrupt", help_text="leave the job running after Ctrl-C")
    flags.switch("-D", "-full-proxy", help_text="delegate a full proxy, not a limited one")
    flags.switch("-prefix", help_text='start each line of a "+" request\'s output with its label')
    flags.switch("-p", "-parse", help_text="only check the syntax")
    flags.switch("-d", "-dryrun", help_text="have the site check the request, and run nothing")
    flags.switch("-a", "-authenticate-only", help_text="only test that the site accepts you")
    flags.switch("-j", "-job-manager-version", help_text="print the site's version")
    flags.option("-status", metavar="JOB", help_text="print a job's state")
    flags.option("-k", "-kill", metavar="JOB", help_text="cancel a job")
    flags.option("-y", "-refresh-proxy", metavar="JOB", help_text="give a job your current proxy")
    flags.option("-stop-manager", metavar="JOB", help_text="have the site stop managing a job")
    return flags


def main(arguments: list[str]) -> int:
    args = _flags().parse(arguments)
    try:
        if args.status is not None:
            return print_status(User.from_environment(), args.status)
        if (args.kill, args.refresh_proxy, args.stop_manager) != (None, None, None):
            return _act_on_job(args)
        if args.authenticate_only:
            return _ping(args)
        if args.job_manager_version:
            return _print_versions(args)
        return _submit(args)
    except GsiError as error:
        print_error(f"globusrun: {error}")
        return _NO_CREDENTIAL
    except GramError as error:
        print_error(f"globusrun: {error} (error code {error.code})")
        return as_exit_status(error.code)


def _act_on_job(args: Namespace) -> int:
    contact = JobContact.parse(args.kill or args.refresh_proxy or args.stop_manager or "")
    job = open_job(User.from_environment(), contact)
    if args.kill:
        job.cancel()
    elif args.refresh_proxy:
        job.renew(limited=not args.full_proxy)
    else:
        job.signal(Signal.STOP_MANAGER)
    return 0


def _site(args: Namespace) -> ServiceContact:
    if args.resource is None:
        raise UsageError("name the site with -r")
    return contact_named(args.resource)


def _ping(args: Namespace) -> int:
    site, user = _site(args), User.from_environment()
    try:
        check_access(user, site)
    except GramError as error:
        print(f"\nGRAM Authentication test failure: {error}")
        return 1
    print("\nGRAM Authentication test successful")
    return 0


def _print_versions(args: Namespace) -> int:
    site = _site(args)
    versions = gram_client.versions(User.from_environment(), site)
    print(f"Toolkit version: {versions.get('toolkit-version', 'unknown')}")
    print(f"Job Manager version: {versions.get('version', 'unknown')}")
    return 0


def _submit(args: Namespace) -> int:
    if (args.rsl is None) == (args.file is None):
        raise UsageError("give one request, either as an argument or with -f")
    source = (
        SourceText("<command line>", args.rsl) if args.file is None else SourceText.read(args.file)
    )
    try:
        request = parse(source.text)
    except RslError as error:
        print_error(source.locate(error, error.offset))
        return _BAD_SYNTAX
    if args.parse and not isinstance(request, Relation):
        print("RSL Parsed Successfully...")
        return 0
    files = (
        FileAccess.WRITE
        if args.write_allow
        else FileAccess.READ
        if args.server
        else FileAccess.NONE
    )
    shows_output = args.output_enable or files is not FileAccess.NONE
    until = _until(args, files)
    options = RunOptions(
        is_batch=until is not Until.ENDED,
        files=files,
        shows_output=shows_output,
        labels_output=args.prefix,
        is_quiet=args.quiet or shows_output or until is not Until.ENDED,
        dry_run=args.dryrun,
        full_proxy=args.full_proxy,
        cancel_on=() if args.no_interrupt else (signal.SIGINT,),
    )
    try:
        if is_multi(request) and (until is Until.ENDED or args.resource is None):
            from clients.globus.multi import run_multi

            site = None if args.resource is None else _site(args)
            return run_multi(User.from_environment(), request, options._replace(site=site), source)
        if args.resource is None:
            args.resource = contact_in(source.text) or None
        site = None if args.resource is None and has_index() else _site(args)
        user = User.from_environment()
        places = places_for(user, request, site)
    except GramError as error:
        return submission_failed(error, source)
    # As in stock globusrun, a single job's request is sent with no streams added.
    plans = [options.plan_for(site, job)._replace(request=job, until=until) for site, job in places]
    return run_job(user, plans, source, quiet=args.quiet or shows_output)


def _until(args: Namespace, files: FileAccess) -> Until:
    if args.fast_batch and files is FileAccess.NONE:
        return Until.ACCEPTED
    return Until.STAGED_IN if args.batch or args.fast_batch else Until.ENDED
