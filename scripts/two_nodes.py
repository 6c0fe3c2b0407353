"""Train on two nodes, as two torchrun agents on this host. Kill one; the other finishes the run."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import make_corpus, step_lines, wait_until
from ranks import free_port

STEPS = 60
KILL_AT_STEP = 15


def start_node(corpus: Path, run: Path, port: int, hosts_rendezvous: bool) -> subprocess.Popen:
    """Start a torchrun agent with one process, in a job that may have one node or two."""
    torchrun_flags = [
        "--nnodes=1:2",
        "--nproc-per-node=1",
        "--max-restarts=3",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--rdzv-id=job",
        f"--rdzv-conf=is_host={hosts_rendezvous},last_call_timeout=8,keep_alive_interval=1",
    ]
    training = ["-m", "halfstep", "train", "conformer", str(corpus), f"--out={run}"]
    training += ["--preset=tiny", "--device=cpu", f"--steps={STEPS}"]
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *torchrun_flags, *training],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )


def main() -> None:
    """Run the job, and fail unless it logged every step, first on two nodes and last on one."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        corpus = make_corpus(Path(folder, "data"), 40)
        survivor = start_node(corpus, run, port, hosts_rendezvous=True)
        victim = start_node(corpus, run, port, hosts_rendezvous=False)
        try:
            wait_until(lambda: len(step_lines(run)) >= KILL_AT_STEP, survivor)
            applied = step_lines(run)[:-1]  # the victim may be a step ahead of the survivor
            victim.kill()
            status = survivor.wait(timeout=200)
        finally:
            survivor.kill()
            victim.kill()
        steps = step_lines(run)

    step_numbers = [step["step"] for step in steps]
    if status != 0 or step_numbers != list(range(1, STEPS + 1)):
        sys.exit(f"The job ended with status {status} and {len(steps)} steps in its log.")
    if steps[: len(applied)] != applied:  # which have their timings
        sys.exit("The job has repeated steps that were applied before the kill.")
    nodes = [step.get("processes", 1) for step in steps]
    if nodes[0] != 2 or nodes[-1] != 1:
        sys.exit(f"The job began on {nodes[0]} node(s) and ended on {nodes[-1]}.")
    print(f"The run finished: {nodes.count(2)} steps on two nodes, then {nodes.count(1)} on one.")


if __name__ == "__main__":
    main()
