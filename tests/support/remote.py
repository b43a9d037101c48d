"""Runs the native kernels in the program of remote.cpp, with every buffer copied there and back."""

import ctypes
import shlex
import subprocess
import threading
import weakref
from array import array
from functools import cache

from specloom.kernels.codebooks import codebook
from specloom.kernels.cpu import library, records
from specloom.kernels.cpu.abi import ENUMS, PANEL


@cache
def tables():
    """The levels and grids, which records point to though they are no tensors."""
    codes = [code for code in ENUMS["Code"] if code != "none"]
    arrays = [records._levels(code)[1] for code in codes]
    arrays += [book.words for book in map(codebook, codes) if book and book.entries is not None]
    return [(each.ctypes.data, each.nbytes) for each in arrays]


class Remote:
    def __init__(self, command):
        self.process = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.lock, self.storages = threading.Lock(), weakref.WeakSet()

    def other_sets(self):
        return []

    def run(self, words, count, threads, grain):
        with self.lock:
            known = [(storage.data_ptr(), storage.nbytes()) for storage in self.storages]
        reply = self.call([0, count, threads, grain, *words], known + tables())
        library.raise_for(reply[0], reply[1:].partition(b"\0")[0])

    def write_rows(self, panels, first, rows, length, source, size):
        reached = -(-(first + rows) // PANEL) * PANEL
        buffers = [(panels, reached * length * size), (source, rows * length * size)]
        self.call([1, panels, first, rows, length, source, size], buffers)

    def touch(self, address, size, threads):
        pass

    def call_on_threads(self, callback, threads):
        """Another process cannot call Python, so the pool has only the caller."""
        callback()

    def call(self, words, known):
        """A word that points into a known buffer is taken for an address."""
        buffers, addresses = {}, []
        for index, word in enumerate(words):
            for start, size in known if word > 2**20 else ():
                if start <= word < start + size:
                    words[index] -= start
                    addresses += [index, buffers.setdefault((start, size), len(buffers))]
                    break
        message = [array("q", [len(buffers)])]
        for start, size in buffers:
            message += [array("q", [size]), ctypes.string_at(start, size)]
        message.append(array("q", [len(words), *words, len(addresses) // 2, *addresses]))
        with self.lock:
            self.process.stdin.write(b"".join(message))
            self.process.stdin.flush()
            reply = self.process.stdout.read(256)
            assert len(reply) == 256, "the kernels' process has ended"
            for start, size in buffers:
                ctypes.memmove(start, self.process.stdout.read(size), size)
        return reply


def install(command):
    """From now on, the only instruction set is the one that `command` runs. It goes by the name of the portable one."""
    remote, address = Remote(command), records.Records.address

    def noted(self, tensor):
        if tensor.is_cpu:
            with remote.lock:
                remote.storages.add(tensor.untyped_storage())
        return address(self, tensor)

    library.load, records.Records.address = lambda isa: remote, noted
