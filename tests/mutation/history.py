"""What earlier runs saw: each test's time and the functions it calls, and the test that caught each mutant.

It only decides the order in which tests are tried, so it may be stale or missing. Git ignores it.
"""

import contextlib
import sqlite3

from tests.mutation.source import ROOT

PATH = ROOT / ".pytest_cache" / "mutation.sqlite"
SCHEMA = """
pragma journal_mode = wal;
create table if not exists times (test primary key, seconds);
create table if not exists calls (key, test, primary key (key, test)) without rowid;
create table if not exists catches (mutant primary key, test);
"""


@contextlib.contextmanager
def _opened():
    # A connection must not cross a fork, so none is kept.
    with contextlib.closing(sqlite3.connect(PATH, timeout=60)) as database, database:
        database.execute("pragma synchronous = off")
        yield database


def create():
    PATH.parent.mkdir(exist_ok=True)
    with _opened() as database:
        database.executescript(SCHEMA)


def _query(statement, *values):
    with _opened() as database:
        return database.execute(statement, values).fetchall()


def times():
    return dict(_query("select * from times"))


def catches():
    return dict(_query("select * from catches"))


def callers(pattern):
    """The tests that call a function whose key fits the glob pattern."""
    return {test for (test,) in _query("select test from calls where key glob ?", pattern)}


def record_catch(mutant, test):
    _query("replace into catches values (?, ?)", mutant, test)


def record_tests(observed):
    """`observed` has a test's id, its seconds, and the keys of the functions that it called."""
    with _opened() as database:
        for test, seconds, keys in observed:
            database.execute("replace into times values (?, ?)", (test, seconds))
            database.executemany("replace into calls values (?, ?)", ((key, test) for key in keys))
