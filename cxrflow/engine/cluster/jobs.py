"""Ray's Jobs API: start a Python command on a cluster, and follow it."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cxrflow.errors import CxrflowError

_CONNECT_S, _FIRST_REPLY_S, _REPLY_S = 10, 15, 120
_POLL_S = 1
_OUTAGE_S = 60
"""How long a job is still waited for once its cluster has stopped answering."""
_INTERPRETER = "CXRFLOW_PYTHON"


@dataclass(frozen=True)
class JobOutcome:
    status: str
    exit_code: int | None
    """None for a job that was stopped, or never started."""
    output: str
    """The command's stdout and stderr together, which is how Ray keeps them."""


class JobServer:
    """The Jobs server of one cluster. Every request carries the token and has a time limit."""

    def __init__(self, address: str) -> None:
        from cxrflow.engine.cluster.ray_private import jobs_client

        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        with self._translating_errors():
            if not self.address.startswith(("http://", "https://")):
                raise ValueError("not an HTTP address")
            self._client = jobs_client(self.address, _timeout)

    def start(self, folder: Path, arguments: Sequence[str]) -> str:
        """Run ``python ARGUMENTS`` in a copy of ``folder``, which holds cxrflow. Returns its id."""
        from cxrflow.engine.cluster.ray_private import SETUP_HOOK_VARIABLE

        variables = {
            SETUP_HOOK_VARIABLE: f"{__name__}.{name_interpreter.__name__}",
            # `ray job stop` then acts as Ctrl-C does: the job commits what it has.
            "RAY_JOB_STOP_SIGNAL": "SIGINT",
            "RAY_JOB_STOP_WAIT_TIME_S": "60",
        }
        with self._translating_errors():
            return str(
                self._client.submit_job(
                    entrypoint=f'exec "${_INTERPRETER}" {shlex.join(arguments)}',
                    runtime_env={"working_dir": str(folder), "env_vars": variables},
                )
            )

    def status(self, job_id: str) -> str:
        with self._translating_errors():
            return str(self._client.get_job_status(job_id).value)

    def follow(self, job_id: str, log: Callable[[str], object]) -> JobOutcome:
        """Pass each line of the job's log to ``log`` until the job ends.

        This polls, because Ray's log socket cannot resume, nor notice a server that went silent.
        """
        shown, answered = 0, time.monotonic()
        while True:
            try:
                with self._translating_errors():
                    job = self._client.get_job_info(job_id)
                    text = self._client.get_job_logs(job_id)
            except CxrflowError as error:
                if time.monotonic() - answered > _OUTAGE_S:
                    raise CxrflowError(f"{error}\n{self.directions(job_id)}") from error
            else:
                answered = time.monotonic()
                ended = job.status.is_terminal()
                lines = (text.removesuffix("\n") + "\n" if ended else text).split("\n")[:-1]
                for line in lines[shown:]:
                    log(line)
                shown = max(shown, len(lines))
                if ended:
                    if job.driver_exit_code is None and job.status == "FAILED":
                        log(job.message)
                    output = text.partition(f"{job.entrypoint}\n")[2]
                    return JobOutcome(job.status.value, job.driver_exit_code, output)
            time.sleep(_POLL_S)

    def directions(self, job_id: str) -> str:
        where = shlex.join(["--address", self.address, job_id])
        return f"Follow the job: ray job logs --follow {where}\nStop it: ray job stop {where}"

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        from cxrflow.engine.cluster.ray_private import silenced

        try:
            with silenced():
                yield
        except AuthenticationError as error:
            raise CxrflowError(
                f"The token for the Ray cluster at {self.address} is missing or wrong. "
                "Put it in RAY_AUTH_TOKEN, or name its file in RAY_AUTH_TOKEN_PATH."
            ) from error
        except (OSError, ValueError, KeyError) as error:
            raise CxrflowError(
                f"No Ray Jobs server answers at {self.address}. Give the head node's "
                "http://HOST:PORT (usually port 8265), and check that the cluster is up."
            ) from error
        except RuntimeError as error:
            cause = str(error).strip(". \n").splitlines()[-1][:300]
            raise CxrflowError(
                f"The server at {self.address} refused the request ({cause}). "
                "Check that this is the address of a Ray cluster's Jobs server."
            ) from error


def name_interpreter() -> None:
    """Runs in the Ray worker that starts a job, whose PATH may lead to some other Python."""
    os.environ[_INTERPRETER] = sys.executable


def _timeout(endpoint: str) -> tuple[float, float]:
    return _CONNECT_S, _FIRST_REPLY_S if endpoint == "/api/version" else _REPLY_S
