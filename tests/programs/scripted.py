"""Drives scripted_verbs, for tests that act from outside between one verb and the next."""

import contextlib
import itertools
import os
import select

import hosts

# A program that waits for its daemon may give up after as little as 5 s. That must not pass for progress.
PATIENCE = 4
RETRY_EXCEEDED = "transport retry counter exceeded"
_serials = itertools.count(1)


class Program:
    def __init__(self, process):
        self.process = process
        self.pid = process.popen.pid

    def ask(self, command, name, number=0, patience=PATIENCE):
        print(command, name, number, file=self.process.popen.stdin, flush=True)
        assert select.select([self.process.popen.stdout], [], [], patience)[0], f"{command} has not returned"
        return self.process.popen.stdout.readline().strip()

    def explanation(self, *words):
        """Reads standard error until it has had a line with each of the words, and returns it all."""
        errors, text = self.process.popen.stderr, ""
        while not (text.endswith("\n") and all(word in text for word in words)):
            assert select.select([errors], [], [], PATIENCE)[0], f"{words} did not come: {text.strip()}"
            more = os.read(errors.fileno(), 1 << 16)
            assert more, f"the program has ended: {text.strip()}"
            text += more.decode()
        return text.strip()


class Qp:
    """The kind is rc, impatient_rc or ud."""

    def __init__(self, program, kind):
        self.program, self.name = program, f"qp{next(_serials)}"
        self.number = int(program.ask(f"create_{kind}", self.name, patience=hosts.PATIENCE))

    def ask(self, command, number=0):
        return self.program.ask(command, self.name, number)

    def do(self, command, number=0):
        assert self.ask(command, number) == "done"

    def send(self, seed=0):
        """Returns the status of the completion."""
        self.do("post_send", seed)
        return self.ask("complete")


@contextlib.contextmanager
def scripted(host, build):
    with host.start(build / "bin/scripted_verbs") as process:
        yield Program(process)


def connect(first, second, kind="rc"):
    """A new QP in each of two programs."""
    one, other = Qp(first, kind), Qp(second, kind)
    one.do("connect", other.number)
    other.do("connect", one.number)
    return one, other


def transfer(sender, receiver):
    """One checked message. The receiving program makes no call until the send has completed."""
    seed = next(_serials)
    receiver.do("post_receive")
    assert sender.send(seed) == "success"
    assert receiver.ask("check", seed) == "success"


def converse(one, other, rounds=5):
    for _ in range(rounds):
        transfer(one, other)
        transfer(other, one)
