"""Runs jobs in forked workers, so that a crash or a hang costs one job."""

import multiprocessing
import time
from multiprocessing.connection import wait

import torch


def _serve(connection, function, jobs):
    # PyTorch rebuilds its thread pool at the first use after a fork, and takes no lock for that.
    # Autograd's threads, one for each device, would race to do it.
    torch.set_num_threads(torch.get_num_threads())
    while (index := connection.recv()) is not None:
        connection.send(function(jobs[index]))


class _Worker:
    def __init__(self, function, jobs):
        self.connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=_serve, args=(theirs, function, jobs), daemon=True)
        self.process.start()
        theirs.close()

    def assign(self, index):
        self.index, self.started = index, time.monotonic()
        self.connection.send(index)

    def stop(self):
        self.process.kill()
        self.process.join()


def run_all(function, jobs, workers, timeout):
    """Yield each job, its seconds, and its result or else the text of what befell its worker.

    The calling process must not have used the device, since Go does not survive a fork.
    """
    waiting, idle, busy = list(reversed(range(len(jobs)))), [], []
    while waiting or busy:
        while waiting and len(busy) < workers:
            busy.append(idle.pop() if idle else _Worker(function, jobs))
            busy[-1].assign(waiting.pop())
        ready = wait([worker.connection for worker in busy], timeout=1)
        for worker in list(busy):
            seconds = time.monotonic() - worker.started
            if worker.connection not in ready and seconds < timeout:
                continue
            busy.remove(worker)
            try:
                if worker.connection not in ready:
                    raise TimeoutError
                outcome = worker.connection.recv()
                idle.append(worker)
            except (EOFError, OSError) as error:
                worker.stop()
                hung = isinstance(error, TimeoutError)
                outcome = f"no answer in {timeout} s" if hung else "the process crashed"
            yield jobs[worker.index], seconds, outcome
    for worker in idle:
        worker.stop()
