"""Several processes give what one does: Ray workers, torchrun, and receivers behind a fan-out."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import ExitStack

import pytest
import torch
import zmq

from argand.errors import ArgandError
from argand.graphs import Graph, block_type
from argand.io.zeromq import fan_out
from argand.io.zeromq.raw_frames import pack_raw, unpack_raw
from argand.models.weights import read_tensors
from argand.stream import Samples, Source
from argand.stream.receiving import synchroniser_for
from argand.waveform import load_waveform
from argand_sim import evaluation
from argand_sim.cli.recipes import dataset, evaluate
from argand_sim.cli.train import train
from argand_sim.cluster import Cluster
from argand_sim.datasets import shards, writing
from support import (
    ANY_PORT,
    DEADLINE_S,
    ROOT,
    Keep,
    add,
    background,
    nr_waveform,
    packets_of,
    simulate,
    write_recipe,
)

pytestmark = pytest.mark.xdist_group("scale")
BURST = load_waveform("burst-2x2")
KINDS = {"burst": BURST, "nr": nr_waveform()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rates(path):
    curves = json.loads(path.read_text())["receivers"].values()
    return [
        [point[name] for name in evaluation.METRICS]
        for curve in curves
        for point in curve["points"]
    ]


@pytest.fixture(scope="module")
def cluster():
    """Real Ray processes on loopback: a head, and a function that adds a node of one worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps Ray on 127.0.0.1
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray saves one in the home folder
        patch.setenv("RAY_worker_niceness", "0")  # or other tests would starve them
        import ray
        from ray.cluster_utils import Cluster as Nodes

        settings = {"num_cpus": 1, "object_store_memory": 200 << 20}
        nodes = Nodes(initialize_head=True, head_node_args=settings | {"include_dashboard": False})
        assert nodes.address.startswith("127.0.0.1:")
        yield nodes.address, lambda: nodes.add_node(**settings)
        ray.shutdown()
        nodes.shutdown()


def test_no_one_and_two_ray_workers_give_the_same_data_set_and_error_counts(cluster, tmp_path):
    address, add_worker = cluster
    recipe, results = write_recipe(tmp_path, settings="frames = 12\nframes_per_shard = 2"), []
    for workers in range(3):
        if workers == 2:
            add_worker()
        where, figures = address if workers else None, tmp_path / f"{workers}.json"
        dataset(recipe, tmp_path / str(workers), cluster=where)
        evaluate(recipe, ["neural"], "8:12:4", 70, json=figures, rounds=1, cluster=where)
        results.append((contents(tmp_path / str(workers)), rates(figures)))
    assert results[0] == results[1] == results[2]
    assert len(results[0][0]) == 1 + 6 * 10 and 0 < results[0][1][0][3]["value"] < 1


def test_a_killed_ray_worker_loses_nothing_and_an_error_comes_back_as_one_line(cluster, tmp_path):
    def work(number):
        if number == 2 and not (mark := tmp_path / "killed").exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return len((tmp_path / "absent").read_text()) if number == 9 else number**2

    assert dict(Cluster(cluster[0]).run(lambda: work, range(5))) == {n: n**2 for n in range(5)}
    assert (tmp_path / "killed").exists()
    with pytest.raises(ArgandError, match=r"^on the cluster: .*absent"):
        list(Cluster(cluster[0]).run(lambda: work, [9]))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ArgandError, match=r"\[cluster\]"):
        Cluster("auto")


def stopping(monkeypatch, owner, name, after):
    """Have a function raise Ctrl-C once, after so many calls. Returns the list of its calls."""
    real, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(arguments[-1])
        if len(calls) == after + 1:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_an_interrupted_data_set_resumes_from_its_finished_shards(tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, settings="frames = 8\nframes_per_shard = 2")
    dataset(recipe, tmp_path / "whole")
    calls = stopping(monkeypatch, writing, "write_shard", 2)
    with pytest.raises(KeyboardInterrupt):
        dataset(recipe, tmp_path / "pieces")
    with pytest.raises(ArgandError, match="unfinished"):
        shards.DataSet(tmp_path / "pieces")
    (other := tmp_path / "other").mkdir()
    with pytest.raises(ArgandError, match="other settings"):
        dataset(write_recipe(other), tmp_path / "pieces")
    (tmp_path / "pieces" / "shard-00000-h.sigmf-data").unlink()
    dataset(recipe, tmp_path / "pieces", force=True)
    assert calls == [0, 1, 2, 0, 2, 3]
    assert contents(tmp_path / "pieces") == contents(tmp_path / "whole")


def test_an_interrupted_evaluation_resumes(tmp_path, monkeypatch):
    settings = write_recipe(tmp_path), ["ls-lmmse"], "12", 70
    evaluate(*settings, json=tmp_path / "whole.json")
    calls = stopping(monkeypatch, evaluation.Sweep, "measure", 1)
    with pytest.raises(KeyboardInterrupt):
        evaluate(*settings, json=tmp_path / "pieces.json")
    evaluate(*settings, json=tmp_path / "pieces.json")
    assert [job.batch for job in calls] == [0, 1, 1, 2]
    assert rates(tmp_path / "pieces.json") == rates(tmp_path / "whole.json")
    assert not list(tmp_path.glob("*.progress"))


def test_two_processes_train_as_one_does_at_the_same_total_batch(tmp_path):
    dataset(write_recipe(tmp_path, settings="frames = 20"), tmp_path / "set")
    data, words = (
        [str(tmp_path / "set")],
        ["-o", tmp_path / "two.safetensors", "--steps=3", "--learning-rate=0.03"],
    )
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    command = [sys.executable, *launcher, "-m", "argand", "train", *data, *words]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=DEADLINE_S, env=environment
    )
    assert result.stdout.count("step 3 of 3") == 1, result.stderr
    for batches in (1, 2):
        train(
            tmp_path / f"{batches}.safetensors", data, steps=3, learning_rate=0.03, batches=batches
        )
    two, same, half = (read_tensors(tmp_path / f"{name}.safetensors")[0] for name in ("two", 2, 1))
    torch.testing.assert_close(two, same, atol=2e-6, rtol=0)
    assert max((two[name] - half[name]).abs().max() for name in two) > 1e-4


def test_a_data_set_is_streamed(tmp_path, rng):
    dataset(
        write_recipe(tmp_path, settings="frames = 120\nframes_per_shard = 60"), tmp_path / "set"
    )
    tracemalloc.start()
    data = shards.DataSet(tmp_path / "set")
    for _ in range(20):
        data.pick(4, rng, False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(path.stat().st_size for path in writing.own_files(tmp_path / "set")) / 10


def test_two_workers_give_the_same_packets_as_one_process_in_order(tmp_path):
    def source(graph):
        graph.add("payloads", frames=400, seed=7).add("transmitter")
        return graph.add("channel", snr_db=14, redraw=True).add("synchroniser")

    front = source(Graph(BURST)).add("fan-out", url=ANY_PORT).add(Keep)
    front.prepare()
    text = (ROOT / "flowgraphs" / "worker.toml").read_text()
    text = text.replace('tcp://127.0.0.1:5580"', f'{front.urls["fan-out"]}"\nends = true')
    (tmp_path / "w.toml").write_text(text)
    with ExitStack() as stack:
        workers = [stack.enter_context(background("run", tmp_path / "w.toml")) for _ in range(2)]
        for worker in workers:
            assert any("0 frames" in line for line in worker.stderr)  # it is ready
        front.run()
        shares = [
            int(worker.communicate(timeout=DEADLINE_S)[1].splitlines()[-1].split()[0])
            for worker in workers
        ]
    assert front["Keep"].packets == packets_of(add(source(Graph(BURST)), "equaliser", "decoder"))
    assert sum(shares) == 400 and min(shares) > 0


@pytest.mark.parametrize("live", [False, True])
def test_a_dead_worker_costs_at_most_the_frames_that_it_held_and_they_are_counted(live):
    x, period = simulate(BURST, 12, snr_db=25), 7024
    runs = [
        Samples(
            x[n * period :][: 3 * period],
            n * period,
            restarted=True,
            arrived_s=time.monotonic() if live else None,
        )
        for n in range(0, 12, 3)
    ]
    front = Graph(BURST, max_delay_ms=float("inf")).add(
        block_type(gives="samples")(lambda: Source(runs))
    )
    front.add("synchroniser").add("fan-out", url=ANY_PORT).add(Keep).prepare()
    url = front.urls["fan-out"]
    worker = add(
        Graph(BURST).add("worker-in", url=url, ends=True), "equaliser", "decoder", "worker-out"
    )
    worker.prepare()

    def die_and_be_replaced():
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.connect(url)
            socket.send(b"argand worker 2")
            for _ in range(2):
                socket.recv_multipart()
        worker.run()

    threading.Thread(target=die_and_be_replaced, daemon=True).start()
    front.run()
    assert [p.frame for p in front["Keep"].packets] == [*range(6 * live, 12)]
    assert front.load.orphaned_frames == 6 * live


def synchronised(waveform, samples):
    source = block_type(gives="samples")(lambda: Source([Samples(samples)]))
    return Graph(waveform).add(source).add("synchroniser")


def start_worker(front, waveform, *stages):
    """A thread that serves a prepared fan-out until its stream ends."""
    worker = Graph(waveform).add("worker-in", url=front.urls["fan-out"], ends=True)
    add(worker, *stages, "decoder", "worker-out").prepare()
    threading.Thread(target=worker.run, daemon=True).start()


@pytest.mark.parametrize("stages", [["equaliser"], ["estimator", "detector"]], ids="-".join)
@pytest.mark.parametrize("kind", KINDS)
def test_workers_that_demodulate_give_the_same_packets_as_one_process(kind, stages, monkeypatch):
    waveform, raw_frames = KINDS[kind], []
    samples = simulate(waveform, 30, "tdl-a", snr_db=20, cfo_hz=41e3, delay_samples=77)

    def counted(parts, link):
        raw_frames.extend((item := unpack_raw(parts, link)).sample)
        return item

    monkeypatch.setattr(fan_out, "unpack_raw", counted)
    front = synchronised(waveform, samples).add("fan-out", url=ANY_PORT).add(Keep)
    front.prepare()
    start_worker(front, waveform, *stages)
    front.run()
    alone = packets_of(add(synchronised(waveform, samples), *stages, "decoder"))
    assert front["Keep"].packets == alone
    assert raw_frames == [packet.sample for packet in alone]
    assert [packet.crc_ok for packet in alone] == [True] * 30


def raw_job(waveform):
    samples = Samples(simulate(waveform, 10, snr_db=25))
    item = next(iter(synchroniser_for(waveform, raw=True).run([samples])))
    return [bytes(part) for part in pack_raw(item, waveform)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_raw_job_that_does_not_fit_is_refused(kind):
    waveform, other = KINDS[kind], KINDS["nr" if kind == "burst" else "burst"]
    header, *frames = raw_job(waveform)
    assert len(unpack_raw([header, *frames], waveform).sample) == len(frames)

    def changed(**fields):
        return [json.dumps(json.loads(header) | fields).encode(), *frames]

    for parts, cause in [
        (raw_job(other), "do not fit this worker's waveform"),
        ([header, *frames[:-1]], "do not fit"),
        ([header, *frames[:-1], frames[-1][:-8]], "do not fit"),
        (changed(number=[99] * len(frames)), "do not fit"),
        (changed(antennas=3), "do not fit"),
        (changed(antennas=1), "needs 2 to .* antennas"),
        (changed(cfo="none"), "bad header"),
        ([header[:-5], *frames], "bad header"),
    ]:
        with pytest.raises(ArgandError, match=cause):
            unpack_raw(parts, waveform)


def test_a_worker_with_another_waveform_stops_and_says_why():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.rcvtimeo, socket.linger = 1000 * DEADLINE_S, 0
        socket.bind(ANY_PORT)
        worker = Graph(BURST).add("worker-in", url=socket.last_endpoint.decode(), ends=True)
        add(worker, "equaliser", "decoder", "worker-out").prepare()
        job = raw_job(KINDS["nr"])

        def hand_out():
            name = socket.recv_multipart()[0]
            socket.send_multipart([name, b"key", *job])
            socket.send_multipart([name, b""])

        (thread := threading.Thread(target=hand_out)).start()
        with pytest.raises(ArgandError, match="do not fit this worker's waveform"):
            worker.run()
        thread.join()


def test_a_worker_of_another_version_gets_no_jobs_and_one_warning(caplog):
    front = synchronised(BURST, simulate(BURST, 6, snr_db=25))
    front.add("fan-out", url=ANY_PORT).add(Keep).prepare()
    with zmq.Context() as context, context.socket(zmq.DEALER) as old:
        old.connect(front.urls["fan-out"])
        deadline_s = time.monotonic() + DEADLINE_S
        while not caplog.messages and time.monotonic() < deadline_s:
            old.send(b"argand worker 1")
            list(front["fan-out"].flush())
        old.send(b"argand worker 1")
        start_worker(front, BURST, "equaliser")
        front.run()
        assert not old.poll(0)
        old.linger = 0
    assert [packet.frame for packet in front["Keep"].packets] == [*range(6)]
    (warning,) = caplog.messages
    assert "another version of Argand" in warning
