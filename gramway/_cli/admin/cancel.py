"""The `gramway admin cancel` command."""

from argparse import Namespace

from adapters.units import batches
from clients.terminal.command import print_error
from gatekeeper.admin.socket_client import await_gatekeeper, call
from gatekeeper.admin.state_access import audit_action, records_of, service_to_filter_by
from gatekeeper.errors import SiteError
from gatekeeper.store.records import Filter
from gram.states import State
from gramway._cli.admin.ban import checked_identity
from gramway._cli.flags import JOBS, flag, site_command, switch
from gsi.names import fields
from rsl.errors import printable

_CANCELS_AT_ONCE = 100
_UNFINISHED = [state for state in State if not state.is_final]


@site_command(
    "7319 --why 'it fills the disk'",
    JOBS,
    flag("--identity IDENTITY", "cancel all jobs of exactly this identity", default=""),
    flag("--service SERVICE", "cancel all jobs of this service", default=""),
    switch("--abandon", "mark a job as failed even if it cannot be reached"),
    flag("--why TEXT", "the reason, which the jobs' owners will see", default=""),
)
def cancel(args: Namespace) -> int:
    if bool(args.jobs) == bool(args.identity or args.service):
        raise SiteError("name jobs, or else give --identity or --service")
    identity, settings = args.identity and checked_identity(args), await_gatekeeper(args.folder)
    with records_of(settings) as records:
        service = service_to_filter_by(settings, records, args.service)
        named = list({job.id: job for job in map(records.job, args.jobs)}.values())
        jobs = named or records.jobs(Filter(states=_UNFINISHED, service=service), None)
        jobs = [
            job for job in jobs if not identity or fields(job.spec.identity) == fields(identity)
        ]
        errors: dict[int, str] = {}
        for batch in batches([job.id for job in jobs if not job.state.is_final], _CANCELS_AT_ONCE):
            replies = call(
                settings, "cancel", jobs=list(batch), why=args.why, abandons=args.abandon
            )
            errors |= dict(zip(batch, replies, strict=True))
    audit_action(settings, "abandon" if args.abandon else "cancel", errors)
    for job_id, error in (pair for pair in errors.items() if pair[1]):
        print_error(printable(f"gramway: job {job_id}: {error}"))
    ended = len(jobs) - len(errors)
    print(
        f"Cancelled {sum(not error for error in errors.values())} job(s)"
        + (f"; {ended} had ended already" if ended else "")
    )
    return int(any(errors.values()))
