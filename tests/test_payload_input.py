"""Cutting files and pipes into payloads."""

import io
import os
import select
import subprocess
from itertools import repeat

import zmq

from argand.io import payloads
from argand.io.payloads import read_payloads
from argand.waveform import load_waveform
from support import ANY_PORT, ARGAND, DEADLINE_S, background


def test_a_pipe_gives_each_write_before_it_ends():
    reading, writing = os.pipe()
    cut = read_payloads(io.FileIO(reading), repeat(4))
    with io.FileIO(writing, "w") as pipe:
        pipe.write(b"hi")
        assert next(cut) == b"hi"
        pipe.write(b"0123456789")
        assert [next(cut) for _ in range(3)] == [b"0123", b"4567", b"89"]
        pipe.write(b"bye")
    assert list(cut) == [b"bye"]


def test_a_short_write_does_not_wait_unless_its_payload_would_be_padded(monkeypatch):
    monkeypatch.setattr(payloads, "_WAIT_FOR_MORE_S", 100 * DEADLINE_S)
    reading, writing = os.pipe()
    cut = read_payloads(io.FileIO(reading), repeat(5000), pads=False)
    with io.FileIO(writing, "w") as pipe:
        for write in (b"one", b"two"):
            pipe.write(write)
            assert next(cut) == write
        pipe.write(bytes(6000))  # this may be a piece of a file
        assert next(cut) == bytes(5000)
        pipe.write(b"end")
        assert next(cut) == bytes(1000) + b"end"


def test_each_write_arrives_as_a_packet_before_the_next_is_made():
    words = ["transmit", "-", "-w", "burst-2x2", "-o", ANY_PORT]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*ARGAND, *words], **pipes) as sender:
        try:
            url = sender.stdout.readline().split()[-1].decode()
            with background("receive", url, "-w", "burst-2x2", "--payloads", "-") as receiver:
                for line in ("one\n", "two\n", "three\n"):
                    sender.stdin.write(line.encode())
                    assert select.select([receiver.stdout], [], [], DEADLINE_S)[0]
                    assert receiver.stdout.readline() == line
        finally:
            sender.kill()


def test_a_file_gives_full_payloads_even_through_a_pipe(tmp_path, monkeypatch):
    monkeypatch.setattr(payloads, "_WAIT_FOR_MORE_S", DEADLINE_S)
    monkeypatch.setattr(payloads, "_READ_BYTES", 3)
    (tmp_path / "in").write_bytes(b"0123456789")
    reading, writing = os.pipe()
    os.write(writing, b"0123456789")
    os.close(writing)
    for file in (tmp_path / "in", reading):
        assert list(read_payloads(io.FileIO(file), repeat(4))) == [b"0123", b"4567", b"89"]


def test_transmit_sends_a_whole_frame_while_its_input_is_open():
    words = ["transmit", "-", "-w", "burst-1x1", "-o", ANY_PORT, "--socket", "push", "--no-tags"]
    frame_bytes = 8 * (load_waveform("burst-1x1").period_samples + 256)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        subprocess.Popen([*ARGAND, *words], **pipes) as sender,
        zmq.Context() as context,
        context.socket(zmq.PULL) as socket,
    ):
        try:
            socket.rcvtimeo = int(1e3 * DEADLINE_S)
            socket.connect(sender.stdout.readline().split()[-1].decode())
            for write in (b"one", b"two"):
                sender.stdin.write(write)
                received = b""
                while len(received) < frame_bytes:
                    received += socket.recv()
                assert len(received) == frame_bytes
        finally:
            sender.kill()
