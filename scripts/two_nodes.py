"""Train on two nodes, as two torchrun agents on this host. Kill one; the other finishes the run."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import make_corpus, step_lines, wait_until

STEPS, KILL_AT = 60, 15


def main() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run, data = folder / "run", make_corpus(folder / "data", 40)

        def node(hosts_rendezvous: bool) -> subprocess.Popen:
            settings = f"is_host={hosts_rendezvous},last_call_timeout=8,keep_alive_interval=1"
            command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2"]
            command += ["--nproc-per-node=1", "--max-restarts=3", "--local-addr=127.0.0.1"]
            command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
            command += [
                f"--rdzv-conf={settings}",
                "-m",
                "halfstep",
                "train",
                "conformer",
                str(data),
            ]
            command += ["--preset=tiny", "--device=cpu", f"--steps={STEPS}", "--save-every-steps=5"]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            return subprocess.Popen([*command, f"--out={run}"], env=environment)

        stays, dies = node(True), node(False)
        try:
            wait_until(lambda: len(step_lines(run)) >= KILL_AT, stays)
            dies.kill()
            status = stays.wait(timeout=200)
        finally:
            for agent in (stays, dies):
                agent.kill()
        steps = step_lines(run)
    sizes = [line.get("processes", 1) for line in steps]
    if status or [line["step"] for line in steps] != list(range(1, STEPS + 1)):
        sys.exit(f"The job ended with status {status} and {len(steps)} steps in its log.")
    if (sizes[0], sizes[-1]) != (2, 1):
        sys.exit(f"The job began on {sizes[0]} node(s) and ended on {sizes[-1]}.")
    print(f"The run finished: {sizes.count(2)} steps on two nodes, then {sizes.count(1)} on one.")


if __name__ == "__main__":
    main()
