"""The calls to the Hub and its Jobs service."""

import configparser
import itertools
import logging
import math
import os
import re
import time
from collections.abc import Callable
from datetime import datetime
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, HfApi, JobHardware, JobInfo, Volume, constants, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.hf_api import RepoFile

from mdlm.cloud.job_spec import BUNDLE_MOUNT, JobSpec, Machine
from mdlm.core.hub_client import HubError, Unreachable, retried, token
from mdlm.data.remote import matches_pattern
from mdlm.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 5
_QUEUE_SECONDS = 3600  # allowed for the wait before a job starts
_ENDED = ("COMPLETED", "ERROR", "CANCELED", "DELETED")


class Service:
    def __init__(self, dry: bool) -> None:
        """A `dry` service does without the answers that need a network or a token."""
        if not dry:
            token()
        self.api = HfApi(token=True if get_token() else None)
        self.dry = dry
        self.dataset = cache(self._dataset)

    @cached_property
    def account(self) -> dict[str, Any]:
        return self._ask("Logging in", lambda: self.api.whoami(token()), {"name": "YOUR_NAME"})

    def offers(self) -> list[Machine]:
        offers: list[Any] = self._ask("Asking for prices", lambda: self.api.list_jobs_hardware(), [])
        return [*map(_machine, offers)] or [Machine(flavor.value) for flavor in JobHardware]

    def check_token_outlasts(self, seconds: int) -> None:
        """Refuse a token that may expire during the job. A browser login's is renewed only on this machine."""
        left = (_token_expiry(self.account) if get_token() else math.inf) - time.time()
        if left < seconds + _QUEUE_SECONDS:
            raise UserError(
                f"Your Hub token expires in {max(left, 0) / 3600:,.1f} hours, and the job may need it for "
                f"{(seconds + _QUEUE_SECONDS) / 3600:,.1f}. Create an access token that may write, at "
                "https://huggingface.co/settings/tokens, and export it as HF_TOKEN."
            )

    def refuse_public(self, bucket: str) -> None:
        def is_public() -> bool:
            try:
                return not self.api.bucket_info(bucket).private
            except HfHubHTTPError as error:
                if error.response.status_code != 404:
                    raise
                return False  # it will be created as a private one

        if self._ask(f"Reading the bucket {bucket}", is_public, False):
            raise UserError(
                f"The bucket {bucket} is public, and would show the run's weights, config and metrics. Name a "
                "private one in job.bucket, or set hub.private=false if that is meant."
            )

    def submit(self, jobs: list[JobSpec]) -> list[JobInfo]:
        """Submit the jobs that are not running yet. If any clashes with a running one, none is submitted."""
        found = [retried(f"Listing the jobs of {job.namespace}", partial(self._running, job)) for job in jobs]
        started = []
        for job, running in zip(jobs, found, strict=True):
            started.append(running or self._submit(job))
            log.info(f"{'Already running' if running else 'Submitted'} {job.name}: {started[-1].url}")
        return started

    def follow(self, jobs: list[JobSpec], started: list[JobInfo]) -> None:
        """Follow one job after the other, and fail unless all have completed."""
        failures = []
        for index, (job, info) in enumerate(zip(jobs, started, strict=True)):
            try:
                status = self._follow(job, info).status
            except (KeyboardInterrupt, HubError):
                log.warning("The work goes on, and is paid for. Repeat this command to follow it, or end it:")
                for each in started[index:]:
                    log.warning(f"hf jobs cancel {each.id} --namespace {each.owner.name}")
                raise
            outcome = f"{job.name} ended as {status.stage}{f' ({status.message})' if status.message else ''}"
            log.info(f"=== {outcome}")
            if status.stage != "COMPLETED":
                failures.append(f"{outcome}: {info.url}\n")
        if failures:
            raise UserError(
                f"{''.join(failures)}The same command continues from the last checkpoint, if one was kept."
            )

    def _follow(self, job: JobSpec, started: JobInfo) -> JobInfo:
        """Print the log until the job has ended. The log's own end says nothing, as it may come before the start."""
        secrets = [value for value in _secret_values(job).values() if len(value) > 7]
        where: dict[str, Any] = {"job_id": started.id, "namespace": job.namespace}
        shown = 0

        def show_log(follow: bool) -> None:
            nonlocal shown
            lines = self.api.fetch_job_logs(**where, follow=follow)
            for line in itertools.islice(lines, shown, None):  # each request starts at the first line
                for secret in secrets:
                    line = line.replace(secret, "***")
                log.info(line)
                shown += 1

        while True:
            info = retried("Following the job", lambda: self.api.inspect_job(**where))
            has_ended = info.status.stage in _ENDED
            try:
                if info.status.stage != "SCHEDULING":
                    retried("Reading the log", partial(show_log, not has_ended), tries=2 if has_ended else 1)
            except HubError as error:  # the outcome does not depend on the log
                log.warning(str(error))
            if has_ended:
                return info
            time.sleep(_POLL_SECONDS)

    def _dataset(self, repo: str, revision: str | None, pattern: str | None) -> tuple[str | None, int]:
        """Return a dataset's commit, and the bytes of its files that match `pattern`."""

        def measure() -> tuple[str | None, int]:
            commit = self.api.dataset_info(repo, revision=revision).sha
            tree = self.api.list_repo_tree(repo, recursive=True, revision=commit, repo_type="dataset")
            files = [entry for entry in tree if isinstance(entry, RepoFile)]
            if not (sizes := [file.size for file in files if matches_pattern(file.path, pattern or "*")]):
                raise UserError(f"The dataset {repo} has no file that matches {pattern}. Check the address.")
            return commit, sum(sizes)

        return self._ask(f"Reading the dataset {repo}", measure, (revision, 0))

    def _submit(self, job: JobSpec) -> JobInfo:
        bundle = retried("Uploading the job's files", lambda: self._upload_bundle(job))
        if job.bucket:
            create = partial(self.api.create_bucket, job.bucket, private=True, exist_ok=True)
            retried(f"Creating the bucket {job.bucket}", create)

        def start() -> JobInfo:
            # A request whose answer was lost may have been carried out, and must not be paid for twice.
            return self._running(job) or self.api.run_job(
                image=job.image,
                command=job.command,
                env=job.env,
                secrets=_secret_values(job),
                flavor=job.machine.flavor,
                timeout=job.timeout,
                labels=job.labels,
                volumes=[bundle, *job.volumes],
                namespace=job.namespace,
            )

        return retried("Submitting the job", start)

    def _running(self, job: JobSpec) -> JobInfo | None:
        """Return the same job if it is running. Another one that writes to its folder or repo is refused."""
        for other in self.api.list_jobs(status=["SCHEDULING", "RUNNING"], namespace=job.namespace):
            labels = other.labels or {}
            if other.status.stage in _ENDED or not job.destinations & labels.items():
                continue
            if all(labels.get(key) == value for key, value in job.labels.items() if key != "name"):
                return other
            raise UserError(
                f"{other.url} is writing to this run's folder or repo, with other settings. Wait for it, "
                f"cancel it with `hf jobs cancel {other.id}`, or name another run_dir and hub.repo_id."
            )
        return None

    def _upload_bundle(self, job: JobSpec) -> Volume:
        """Upload the bundle to a private dataset, in a folder that is named after its content."""
        repo = f"{job.namespace}/mdlm-jobs"
        self.api.create_repo(repo, repo_type="dataset", private=True, exist_ok=True)
        info = self.api.dataset_info(repo)
        if not info.private:
            raise UserError(
                f"The dataset {repo} is public, and would show your code and data. Make it private."
            )
        commit = info.sha
        present = set(self.api.list_repo_files(repo, repo_type="dataset", revision=commit))
        folder = job.bundle.name
        files = {f"{folder}/{name}": file for name, file in job.bundle.files.items()}
        if added := [CommitOperationAdd(name, file) for name, file in files.items() if name not in present]:
            commit = self.api.create_commit(repo, added, repo_type="dataset", commit_message=folder).oid
        return Volume(type="dataset", source=repo, revision=commit, path=folder, mount_path=BUNDLE_MOUNT)

    def _ask(self, what: str, call: Callable[[], T], dry_answer: T) -> T:
        try:
            return retried(what, call, tries=1 if self.dry else None)
        except HubError as error:
            if not self.dry or (get_token() and not isinstance(error, Unreachable)):
                raise
            log.warning(f"{error} The dry run goes on without.")
            return dry_answer


def _machine(offer: Any) -> Machine:
    units_an_hour = {"second": 3600, "minute": 60, "hour": 1}.get(offer.unit_label)
    price = offer.unit_cost_usd * units_an_hour if units_an_hour else None
    disk = re.fullmatch(r"([\d.]+) ?([GT])i?B", offer.ephemeral_storage)
    return Machine(offer.name, price, float(disk[1]) * {"G": 1e9, "T": 1e12}[disk[2]] if disk else None)


def _token_expiry(account: dict[str, Any]) -> float:
    """Return when the token expires, as the Hub or the client's own record of the login says."""
    if expiry := (account.get("auth") or {}).get("expiresAt"):
        return datetime.fromisoformat(expiry.replace("Z", "+00:00")).timestamp()
    logins = configparser.ConfigParser(interpolation=None)
    logins.read(constants.HF_STORED_TOKENS_PATH, encoding="utf-8")
    for login in logins.values():
        if login.get("hf_token") == token() and "expires_at" in login:
            return float(login["expires_at"])
    # The client renews a browser login's token only on its last day.
    return time.time() + 24 * 3600 if token().startswith("hf_oauth") else math.inf


def _secret_values(job: JobSpec) -> dict[str, str]:
    return {name: token() if name == "HF_TOKEN" else os.environ[name] for name in job.secrets}
