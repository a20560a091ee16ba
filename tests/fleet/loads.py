"""Clients that keep probe guests busy, and know what each may have lost."""

import threading
import time

from coppice_vm import MonitorUnavailable, NotFound, StateLost, Unavailable

# A word of the probe's arena.
ADDRESS = 0x300000


class Counter:
    """Counts up in its guest's memory. It may go back only when the fleet says so."""

    def __init__(self, box):
        self.box = box
        self.acknowledged = 0
        self.sent = 0
        self.may_have_lost = False
        self.errors = []
        self.faults = []
        self.is_gone = False

    def step(self):
        self.sent += 1
        try:
            reply = self.box.run(
                f"peek {ADDRESS}; poke {ADDRESS} {self.sent}", check=True
            )
        except (Unavailable, MonitorUnavailable, StateLost, NotFound) as error:
            self.errors.append(error)
            self.may_have_lost |= isinstance(error, StateLost)
            self.is_gone = isinstance(error, NotFound)
            time.sleep(0.1)
            return
        found = int(reply.stdout.split()[0])
        least = 0 if self.may_have_lost else self.acknowledged
        if not least <= found < self.sent:
            self.faults.append(f"{self.box.id} has {found}, after {self.acknowledged}")
        self.acknowledged = self.sent
        self.may_have_lost = False
        self.is_gone = False


class Load:
    """At its end, each sandbox that is still there has answered once more."""

    def __init__(self, boxes):
        self.counters = [Counter(box) for box in boxes]
        self.is_over = False
        self.failures = []
        self.threads = [
            threading.Thread(target=self.run, args=(it,)) for it in self.counters
        ]

    def __enter__(self):
        for counter in self.counters:
            counter.step()
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, kind, *error):
        self.is_over = True
        for thread in self.threads:
            thread.join()
        if kind is None:
            assert (
                self.failures + [fault for it in self.counters for fault in it.faults]
                == []
            )

    def run(self, counter):
        try:
            while not self.is_over:
                counter.step()
                time.sleep(0.02)
            for _ in range(100):
                counter.step()
                if counter.acknowledged == counter.sent or counter.is_gone:
                    return
            self.failures.append(counter.errors[-1])
        except Exception as error:
            self.failures.append(error)

    def progress(self):
        return [counter.acknowledged for counter in self.counters]

    @property
    def errors(self):
        return [error for counter in self.counters for error in counter.errors]

    @property
    def gone(self):
        return [counter.box.id for counter in self.counters if counter.is_gone]

    @property
    def losses(self):
        return [error for error in self.errors if isinstance(error, StateLost)]
