"""Run a Ray cluster that takes cxrflow jobs on this machine, until Ctrl-C."""

import argparse
import signal
import sys
import time

from cxrflow.engine.cluster import one_host
from cxrflow.errors import CxrflowError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8265, help="of the Jobs server (8265)")
    parser.add_argument("--cpus", type=int, help="cores to offer (all)")
    parser.add_argument("--gpus", type=int, help="GPUs to offer (all)")
    options = parser.parse_args()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        with one_host.head(options.port, options.cpus, options.gpus) as head:
            print(f"Submit jobs:  cxrflow submit --address {head.jobs_url} ...")
            print(f"Or attach:    RAY_ADDRESS={head.address} cxrflow ...")
            print("Ctrl-C ends the cluster and its jobs.", flush=True)
            while head.alive():
                time.sleep(1)
            sys.exit("Error: one of Ray's servers has died. Start the cluster again.")
    except CxrflowError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
