import collections
import dataclasses
import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import neuralode as node
from neuralode.tracing import trees
from neuralode.tracing.devices import to_host


def sample():
    return {
        "weights": [np.arange(6, dtype=np.float32).reshape(2, 3).T, None],
        "pair": (np.float32(1.5), np.array(2.0)),
        "isotherm": node.pde.Freundlich(3.5e-4, np.array([0.874])),
        "numbers": [1, 2.5, True, 1 - 2j, float("inf"), "µ"],
        "keys": {3: np.array([True, False]), (1, "a"): np.array([1j], np.complex64)},
        "empty": [np.zeros((0, 2)), {}],
    }


def assert_same(found, expected):
    assert trees.flatten(found)[1] == trees.flatten(expected)[1]
    for a, b in zip(trees.leaves(found), trees.leaves(expected)):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.npz"


def write_by_hand(path, tree, version=1, write=np.savez, **arrays):
    manifest = json.dumps({"format": "neuralode", "version": version, "tree": tree})
    write(path, manifest=np.frombuffer(manifest.encode(), np.uint8), **arrays)


def test_round_trip(path):
    node.save(path, sample())
    assert_same(node.load(path), sample())
    assert os.listdir(path.parent) == [path.name]


def test_arrays_of_either_device_load_as_numpy_and_numpy_reads_the_file(path, xp):
    node.save(path, [xp.arange(3.0)])
    assert_same(node.load(path), [to_host(xp.arange(3.0))])
    with np.load(path, allow_pickle=False) as file:
        assert file["leaf0"].tolist() == [0, 1, 2]


def test_format_version_1_stays_readable():
    assert_same(node.load(Path(__file__).with_name("version1.npz")), sample())


def test_classes_are_filled_without_running_their_code(path):
    built = []
    Pair = collections.namedtuple("Pair", "a b")

    @dataclasses.dataclass(frozen=True, slots=True)
    class Rates:
        k: object

        def __post_init__(self):
            built.append(self)

    tree = Rates(Pair(1.0, 2.0))
    node.save(path, tree)
    assert_same(node.load(path, classes=[Rates, Pair]), tree)
    assert len(built) == 1
    with pytest.warns(UserWarning, match="Rates.*came back as a dict"):
        assert node.load(path) == {"k": {"a": 1.0, "b": 2.0}}


@pytest.mark.parametrize(("module", "name"), [("this", "s"), ("os", "getcwd"), ("numpy", "f2py.x")])
def test_a_name_in_a_file_is_never_imported_or_called(path, module, name):
    write_by_hand(path, {"record": [module, name, {"x": 1}]})
    before = set(sys.modules)
    with pytest.warns(UserWarning, match="came back as a dict"):
        assert node.load(path) == {"x": 1}
    assert not {"this", "numpy.f2py"} & (set(sys.modules) - before)


def test_foreign_and_oversized_files_are_refused(path):
    def refused(message, **options):
        with pytest.raises(ValueError, match=message):
            node.load(path, **options)

    np.savez(path, x=np.ones(3))
    refused("not written by neuralode")
    refused("max_bytes", max_bytes=100)
    write_by_hand(path, None, version=2)
    refused("version 2")
    write_by_hand(path, {"array": "x"}, x=np.array([{}], object))
    refused("dtype object")
    write_by_hand(path, {"array": "x"}, write=np.savez_compressed, x=np.zeros(10**5))
    refused("compressed")
    write_by_hand(path, {"list": [{"array": "x"}] * 2}, x=np.zeros(3))
    refused("used twice")
    write_by_hand(path, json.loads('{"list": [' * 100 + "]}" * 100))
    refused("levels deep")
    write_by_hand(path, {"array": "x"})
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("x.npy", stream.getvalue())
    refused("size that it claims")


def test_what_cannot_be_saved_leaves_the_old_file(path):
    node.save(path, 1)
    with pytest.raises(TypeError, match="function cannot be saved"):
        node.save(path, {"f": sample})
    assert node.load(path) == 1


KILLED_WHILE_WRITING = """
import os, signal, sys, numpy as np, neuralode as node
def half_written(file, *args, **options):
    file.write(b"half an array"); file.flush(); os.kill(os.getpid(), signal.SIGKILL)
np.savez = half_written
node.save(sys.argv[1], np.ones(5))
"""


def test_a_kill_during_a_write_leaves_the_earlier_file_whole(path):
    node.save(path, sample())
    root = Path(node.__file__).parents[1]
    child = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, path], cwd=root)
    assert child.returncode == -signal.SIGKILL
    assert_same(node.load(path), sample())


def test_a_damaged_file_loads_rightly_or_raises(path):
    node.save(path, sample())
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(500):
        data, at = bytearray(whole), rng.integers(len(whole))
        data[at : at + rng.choice([1, 1, 4, 10**6])] = rng.bytes(rng.choice([1, 1, 4]))
        path.write_bytes(data)
        try:
            loaded = node.load(path)
        except ValueError as error:
            assert "cannot be loaded" in str(error)
            refused += 1
        else:
            assert_same(loaded, sample())
    assert refused > 250
