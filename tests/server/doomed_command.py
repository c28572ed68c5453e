"""`python -m tests.server.doomed_command COUNT ARGUMENTS...`: an actserve command that gets SIGKILL at that count of
the moments before, in and after its changes to a log."""

import itertools
import os
import signal
import sys

from actserve_cli.main import main
from actserve_policy.store import folder
from actserve_policy.store.bucket import BucketBlobs

countdown = itertools.count(-int(sys.argv[1]))


def tick():
    if next(countdown) == 0:
        os.kill(os.getpid(), signal.SIGKILL)


def ticking(change):
    def call(*arguments):
        tick()
        done = change(*arguments)
        tick()
        return done

    return call


def in_two_parts(delete):
    def call(blobs, *keys):
        delete(blobs, *keys[::2])
        tick()
        delete(blobs, *keys[1::2])

    return call


folder._link = ticking(folder._link)
BucketBlobs.create = ticking(BucketBlobs.create)
for kind in folder.FolderBlobs, BucketBlobs:
    kind.delete = in_two_parts(kind.delete)
sys.exit(main(sys.argv[2:]))
