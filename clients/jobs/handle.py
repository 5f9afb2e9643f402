"""The job handle: what a client can do with a job, whether it uses GRAM or HTTPS."""

import enum
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from clients.transport.retry import OUTAGE_SECONDS, with_retries
from clients.transport.user import User, has_expiring_attributes
from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.messages import OutputRequest, Status
from gram.states import Hold, Signal
from gsi.credential import current_proxy
from gsi.errors import GsiError

if TYPE_CHECKING:
    from gram.subjob import World


class Wake(enum.Enum):
    """The changes that wake a client which follows a job. GRAM reports only states."""

    END = enum.auto()
    STATE = enum.auto()  # each change while the job is in a state where it works or waits
    CHANGE = enum.auto()
    PROGRESS = enum.auto()  # each change, and the progress that the job reports


class Update(NamedTuple):
    """The latest status of a job, as a client that follows the job gets it after each wait."""

    status: Status
    fields: Json  # the same status as JSON, which has more over HTTPS
    reached: Sequence[Status]  # the states that the job has reached since the update before


class JobHandle(ABC):
    """A job at a site. Every method raises `GramError` if the site is unreachable or refuses."""

    user: User
    contact: JobContact
    fields: Json  # the status as JSON, as the site last gave it
    is_two_phase = False  # This is known only for a job that has just been submitted.
    is_at_gramway = True  # If not, the site is stock Globus, which cannot clean, hold or release.
    has_barrier = True  # If not, a subjob waits for its first commit instead.
    gets_updates = True  # If not, no callback has arrived, so the site may not reach the client.
    reloads_proxy = True  # An expired proxy is replaced by the user's present one.

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def signal(self, signal: Signal, argument: str = "") -> Status: ...

    @abstractmethod
    def cancel(self) -> Status: ...

    @abstractmethod
    def renew(self, *, limited: bool = True) -> None:
        """Delegate a new proxy to the job."""

    @abstractmethod
    def clean(self) -> Status: ...

    @abstractmethod
    def hold(self, step: Hold) -> Status: ...

    @abstractmethod
    def release(self) -> Status: ...

    @abstractmethod
    def output(self, request: OutputRequest) -> Iterator[bytes]: ...

    @abstractmethod
    def renew_lease(self) -> None:
        """Keep the site from ending a subjob that has not been released yet."""

    @abstractmethod
    def release_barrier(self, world: "World") -> Status: ...

    @abstractmethod
    def _next_update(self, wake: Wake, previous: Update | None, deadline: float) -> Update:
        """Wait for a change, but for a limited time, and return the job as it is then."""

    def output_to_save(self, request: OutputRequest) -> Iterator[bytes]:
        """Yield a stream that counts as read only once the caller has handled all of it."""
        return self.output(request)

    def subjobs(self) -> Sequence["JobHandle"]:
        """Return the subjobs of a multi-request that the site co-allocates, if it can list them."""
        return ()

    def stop_callbacks(self) -> None:  # noqa: B027 - only GRAM has callbacks
        """Tell the site that this client no longer follows the job."""

    def commit(
        self, phase: Signal = Signal.COMMIT_REQUEST, seconds: float = OUTAGE_SECONDS
    ) -> Status:
        return with_retries(partial(self.signal, phase, "commit"), seconds)

    def follow(self, wake: Wake = Wake.END, deadline: float = math.inf) -> Iterator[Update]:
        """Yield updates until the job has ended or the monotonic `deadline` has passed.

        This goes on through a restart of the site. An update may repeat the one before.
        """
        update = None
        while not update or not (update.status.state.is_final or time.monotonic() >= deadline):
            seconds = min(deadline - time.monotonic(), OUTAGE_SECONDS)
            try:
                update = with_retries(partial(self._next_update, wake, update, deadline), seconds)
            except GramError as error:
                message = f"lost track of {self.contact}, which may still be running: {error}"
                raise GramError(error.code, message) from None
            yield update

    def use_valid_proxy(self) -> None:
        """Load the user's new proxy if the job has outlasted the one that the command had."""
        if not self.reloads_proxy or self.user.token:
            return
        old = self.user.proxy
        if old.seconds_left > 0 and not has_expiring_attributes(old):
            return
        try:
            if (new := current_proxy()).chain != old.chain:
                self.user = self.user.with_proxy(new).at(self.contact.host, None)
        except GsiError:
            if old.seconds_left <= 0:
                message = (
                    "your proxy has expired; run grid-proxy-init, and then gramway wait or "
                    "globus-job-get-output on the job"
                )
                raise GramError(Code.PROXY_EXPIRING, message) from None


def wait_for_end(
    job: JobHandle, watcher: Callable[[], Callable[[Json], None] | None] = lambda: None
) -> Status:
    """Return the last status of a job that this process has not submitted.

    Once the job has a status, `watcher` may return a function that is to get each later one.
    """
    try:
        status = job.status()
    except GramError as error:
        if error.code != Code.CONNECTION_BROKE:  # A closed port is more likely a wrong contact.
            raise
        status = with_retries(job.status)
    if status.state.is_final:
        return status
    on_change = watcher()
    for update in job.follow(Wake.PROGRESS if on_change else Wake.END):
        status = update.status
        if on_change and not status.state.is_final:
            on_change(update.fields)
    return status
