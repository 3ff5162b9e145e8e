"""Real processes that race, are killed or run out of room, in folders and in buckets."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import zlib

import pytest

from support import buckets, processes
from support.paths import TESTS

pytestmark = pytest.mark.slow
SCHEMES = ["file", "s3", "gs"]


class Saver:
    """Calls the functions of saver.py in a process. An error comes back as its type and text."""

    def __init__(self, stack, env):
        script = TESTS / "support/saver.py"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(
            [sys.executable, script], env=processes.environment(**env), **pipes
        )
        self.process = stack.enter_context(process)
        stack.callback(process.kill)

    def start(self, *command):
        print(json.dumps(command, default=str), file=self.process.stdin, flush=True)

    def answer(self):
        return json.loads(self.process.stdout.readline())

    def __call__(self, *command):
        self.start(*command)
        return self.answer()


@pytest.fixture(scope="module")
def servers():
    with buckets.serving() as servers:
        yield servers


@pytest.fixture(scope="module")
def savers(servers):
    """Two that live, and one to kill."""
    with contextlib.ExitStack() as stack:
        yield [Saver(stack, servers.environment()) for _ in range(3)]


class Place:
    """A test's own folder under a scheme."""

    def __init__(self, scheme, tmp_path, servers):
        self.scheme, self.tmp_path, self.servers = scheme, tmp_path, servers
        self.prefix = f"{tmp_path.name}/"

    def __truediv__(self, name):
        if self.scheme == "file":
            return f"{self.tmp_path}/{name}"
        return f"{self.scheme}://{buckets.BUCKET}/{self.prefix}{name}"

    def files(self):
        if self.scheme == "file":
            paths = [path for path in self.tmp_path.rglob("*") if path.is_file()]
            return [str(path.relative_to(self.tmp_path)) for path in paths]
        names = self.servers.names(self.scheme)
        return [name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix)]

    def saves(self):
        """Returns how many saves have any array here."""
        return sum(name.endswith("/0/weight/zarr.json") for name in self.files())


@pytest.fixture(params=SCHEMES)
def place(request, tmp_path, servers):
    return Place(request.param, tmp_path, servers)


def test_of_two_racing_saves_one_returns_and_the_checkpoint_is_its_own(savers, tmp_path):
    for n in range(20):
        for number in (1, 2):
            savers[number - 1].start("save", tmp_path / str(n), number)
        answers = [saver.answer() for saver in savers[:2]]
        assert answers.count(None) == 1, answers
        winner = answers.index(None)
        assert answers[1 - winner].startswith("FileExistsError")
        assert savers[0]("restore", tmp_path / str(n)) == [winner + 1]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(map(str, range(20)))


@pytest.mark.parametrize("after", ["table", "check"])
def test_a_save_that_is_overtaken_fails_and_leaves_nothing(savers, place, after):
    slow, quick, _ = savers
    slow("hold", after, place / "c", 1)
    assert quick("restore", place / "c").startswith("FileNotFoundError")
    assert quick("save", place / "c", 2) is None
    files = [name for name in place.files() if name.startswith("c/")]
    assert slow("release", place / "c").startswith("FileExistsError")
    assert slow("restore", place / "c") == [2]
    assert sorted(place.files()) == sorted(files)
    assert slow("save", place / "c", 1).startswith("FileExistsError")


def test_a_chain_in_each_kind_of_place(savers, place):
    saver = savers[0]
    assert saver("save", place / "run/full", 1) is None
    assert saver("save_changes", place / "links/2", place / "run/full") is None
    assert saver("restore", place / "links/2") == [1, 7]
    assert place.saves() == 1


def test_a_killed_savers_files_are_reclaimed_and_a_live_ones_are_not(savers, servers, tmp_path):
    live, other, victim = savers
    places = [Place(scheme, tmp_path, servers) for scheme in SCHEMES]
    for place in places:
        live("hold", "table", place / "live", 1)
        victim("hold", "check", place / "killed", 3)
    victim("hold", "table", tmp_path / "never_retried", 3)
    victim.process.kill()
    victim.process.wait()
    assert [place.saves() for place in places] == [3, 2, 2]
    for place in places:
        assert other("restore", place / "killed").startswith("FileNotFoundError")
        assert other("save", place / "killed", 2) is None
        assert live("release", place / "live") is None
        assert [other("restore", place / name) for name in ("live", "killed")] == [[1], [2]]
        assert place.saves() == 2


def test_a_save_whose_files_are_deleted_fails(savers, tmp_path):
    savers[0]("hold", "table", tmp_path / "c", 1)
    shutil.rmtree(next(tmp_path.iterdir()))
    assert "files of table 'a' are missing" in savers[0]("release", tmp_path / "c")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("by_manager", [False, True])
def test_a_save_with_no_room_leaves_no_array(savers, tmp_path, by_manager):
    savers[0]("limit_files", 50_000)  # The first table fits.
    answer = savers[0]("save", tmp_path / "c", 1, by_manager)
    savers[0]("limit_files", None)
    assert re.match("ValueError: table 'b' could not be written.*(too large|EFBIG)", answer)
    assert list(tmp_path.rglob("weight" if by_manager else "*")) == []
    assert savers[0]("save", tmp_path / "c", 1, by_manager) is None


@pytest.mark.parametrize("after", ["table", "check"])
def test_of_two_managers_at_one_step_only_the_one_that_is_stored_returns(savers, tmp_path, after):
    savers[0]("hold", after, tmp_path, 1, True)
    savers[1]("hold", "table", tmp_path, 2, True)
    assert re.search("are missing|another save", savers[0]("release", tmp_path))
    if savers[1]("release", tmp_path) is None:
        assert savers[0]("restore", tmp_path / "1/tables") == [2]
    else:
        assert not (tmp_path / "1").exists()


def test_a_name_is_not_percent_decoded(savers, place):
    for number, name in enumerate(["a%20b?c#d", "a b"]):
        assert savers[0]("save", place / name, number) is None
        assert savers[0]("restore", place / name) == [number]
    assert {name.split("/")[0] for name in place.files()} == {"a%20b?c#d", "a b"}


def test_a_retried_commit_is_not_taken_for_a_lost_race(savers):
    path = f"gs://{buckets.BUCKET}/unanswered"
    assert savers[0]("save", path, 4) is None
    assert savers[0]("restore", path) == [4]


def test_format_1_opens_in_a_bucket_where_its_name_was_decoded(savers, servers, tmp_path):
    savers[0]("save", tmp_path / "c", 5)
    for name, data in as_format_1(tmp_path / "c").items():
        folder = "old%20name" if name == "jtbe.json" else "old name"
        servers.gcs.objects[f"{folder}/{name}"] = 1, data
    assert savers[0]("restore", f"gs://{buckets.BUCKET}/old%20name") == [5]


def as_format_1(folder):
    """Returns a checkpoint's files, without what format 2 adds."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    for name in [name for name in files if name.endswith(".json")]:
        document = json.loads(files[name])
        del document["contents" if name == "jtbe.json" else "attributes"]["save"]
        if name == "jtbe.json":
            checksum = zlib.crc32(json.dumps(document["contents"], sort_keys=True).encode())
            document |= {"version": 1, "checksum": checksum}
        files[name] = json.dumps(document).encode()
    return files
