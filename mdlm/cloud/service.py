"""What is asked of the Jobs service."""

import configparser
import functools
import itertools
import logging
import os
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, HfApi, JobHardware, JobInfo, Volume, constants, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.hf_api import RepoFile

from mdlm.cloud.job import BUNDLE, Job
from mdlm.cloud.machines import Machine
from mdlm.core.hub_client import HubError, Unreachable, retried, token
from mdlm.data.remote import matches_pattern
from mdlm.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

POLL_SECONDS = 5
_QUEUE_SECONDS = 3600  # allowed for the wait before a job starts
_ENDED = ("COMPLETED", "ERROR", "CANCELED", "DELETED")


class Service:
    def __init__(self, dry: bool) -> None:
        """A `dry` one does without the answers that need a network or a token."""
        self.api, self.dry = HfApi(token=True if get_token() else None), dry
        if not dry:
            token()
        self.dataset = functools.cache(self._dataset)

    @functools.cached_property
    def account(self) -> dict[str, Any]:
        return self._ask("Logging in", lambda: self.api.whoami(token()), {"name": "YOUR_NAME"})

    @property
    def user(self) -> str:
        return self.account["name"]

    def check_token_outlasts(self, seconds: int) -> None:
        """A browser login's token is renewed on this machine, but a job has only the one that it was given."""
        expires_at = _token_expiry(self.account) if get_token() else None
        if expires_at is not None and (left := expires_at - time.time()) < seconds + _QUEUE_SECONDS:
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
                return False  # it will be created, as a private one

        if self._ask(f"Reading the bucket {bucket}", is_public, False):
            raise UserError(
                f"The bucket {bucket} is public, and would show the run's weights, config and metrics. Name a "
                "private one in job.bucket, or set hub.private=false if that is meant."
            )

    @functools.cached_property
    def offers(self) -> list[Machine]:
        unpriced = [Machine(flavor.value) for flavor in JobHardware]
        return self._ask(
            "Asking for prices", lambda: [*map(Machine.of, self.api.list_jobs_hardware())], unpriced
        )

    def _dataset(self, repo: str, revision: str | None, pattern: str | None) -> tuple[str | None, int]:
        """Its commit, and the bytes of the files that match."""

        def measure() -> tuple[str | None, int]:
            commit = self.api.dataset_info(repo, revision=revision).sha
            tree = self.api.list_repo_tree(repo, recursive=True, revision=commit, repo_type="dataset")
            sizes = [
                e.size for e in tree if isinstance(e, RepoFile) and matches_pattern(e.path, pattern or "*")
            ]
            if not sizes:
                raise UserError(f"The dataset {repo} has no file that matches {pattern}. Check the address.")
            return commit, sum(sizes)

        return self._ask(f"Reading the dataset {repo}", measure, (revision, 0))

    def running(self, job: Job) -> JobInfo | None:
        """The same job, if it has been submitted and has not ended. Another that writes to its places is refused."""
        return retried(f"Listing the jobs of {job.namespace}", lambda: self._running(job))

    def submit(self, job: Job) -> JobInfo:
        volumes = [retried("Uploading the job's files", lambda: self._send(job)), *job.volumes]
        if bucket := job.bucket:
            retried(
                f"Creating the bucket {bucket}",
                lambda: self.api.create_bucket(bucket, private=True, exist_ok=True),
            )

        def start() -> JobInfo:
            # A request whose answer was lost may have been carried out, and must not be paid for twice.
            return self._running(job) or self.api.run_job(
                image=job.image,
                command=job.command,
                env=job.env,
                secrets=_secrets(job),
                flavor=job.machine.flavor,
                timeout=job.seconds,
                labels=job.labels,
                volumes=volumes,
                namespace=job.namespace,
            )

        return retried("Submitting the job", start)

    def follow(self, job: Job, started: JobInfo) -> JobInfo:
        """Print the log until the job has ended. The log's own end says nothing: it may come before the start."""
        shown, hidden = 0, [value for value in _secrets(job).values() if len(value) > 7]

        def show(follow: bool) -> None:
            nonlocal shown
            lines = self.api.fetch_job_logs(job_id=started.id, namespace=job.namespace, follow=follow)
            for line in itertools.islice(lines, shown, None):  # each request starts at the first
                log.info(functools.reduce(lambda text, secret: text.replace(secret, "***"), hidden, line))
                shown += 1

        while True:
            now = retried(
                "Following the job", lambda: self.api.inspect_job(job_id=started.id, namespace=job.namespace)
            )
            ended = now.status.stage in _ENDED
            try:
                if now.status.stage != "SCHEDULING":
                    retried("Reading the log", functools.partial(show, not ended), tries=2 if ended else 1)
            except HubError as error:  # the outcome does not depend on it
                log.warning(str(error))
            if ended:
                return now
            time.sleep(POLL_SECONDS)

    def _running(self, job: Job) -> JobInfo | None:
        for other in self.api.list_jobs(status=["SCHEDULING", "RUNNING"], namespace=job.namespace):
            labels = other.labels or {}
            if other.status.stage in _ENDED or not job.places & labels.items():
                continue
            if all(labels.get(key) == value for key, value in job.labels.items() if key != "name"):
                return other
            raise UserError(
                f"{other.url} is writing to this run's folder or repo, with other settings. Wait for it, "
                f"cancel it with `hf jobs cancel {other.id}`, or name another run_dir and hub.repo_id."
            )
        return None

    def _send(self, job: Job) -> Volume:
        """To a private dataset, in a folder that is named after its content."""
        bundle, repo = job.bundle, f"{job.namespace}/mdlm-jobs"
        self.api.create_repo(repo, repo_type="dataset", private=True, exist_ok=True)
        info = self.api.dataset_info(repo)
        if not info.private:
            raise UserError(
                f"The dataset {repo} is public, and would show your code and data. Make it private."
            )
        commit = info.sha
        present = set(self.api.list_repo_files(repo, repo_type="dataset", revision=commit))
        files = {f"{bundle.name}/{name}": file for name, file in bundle.files.items()}
        if added := [CommitOperationAdd(name, file) for name, file in files.items() if name not in present]:
            commit = self.api.create_commit(
                repo, added, repo_type="dataset", commit_message="A job's files"
            ).oid
        return Volume(type="dataset", source=repo, revision=commit, path=bundle.name, mount_path=BUNDLE)

    def _ask(self, what: str, call: Callable[[], T], otherwise: T) -> T:
        try:
            return retried(what, call, tries=1 if self.dry else None)
        except HubError as error:
            if not self.dry or (get_token() and not isinstance(error, Unreachable)):
                raise
            log.warning(f"{error} The dry run goes on without.")
            return otherwise


def _token_expiry(account: dict[str, Any]) -> float | None:
    """Return when the token expires, as the Hub or the client's own record of the login says."""
    if expiry := (account.get("auth") or {}).get("expiresAt"):
        return datetime.fromisoformat(expiry.replace("Z", "+00:00")).timestamp()
    logins = configparser.ConfigParser(interpolation=None)
    logins.read(constants.HF_STORED_TOKENS_PATH, encoding="utf-8")
    for login in logins.values():
        if login.get("hf_token") == token() and "expires_at" in login:
            return float(login["expires_at"])
    # The client renews a browser login's token only on its last day.
    return time.time() + 24 * 3600 if token().startswith("hf_oauth") else None


def _secrets(job: Job) -> dict[str, str]:
    return {name: token() if name == "HF_TOKEN" else os.environ[name] for name in job.secrets}
