"""Files that cannot be written, and names that start with a tilde."""

import resource
from contextlib import contextmanager

import numpy as np
import pytest

from strata_core.util.errors import InputError, StrataError
from strata_core.util.files import cache_directory, read_text
from strata_core.util.writing import Target, naming_failures


@contextmanager
def full_disk():
    """No file may grow. Python ignores the signal that comes with the error."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_found_before_the_work_and_loses_nothing_after_it(tmp_path):
    (path := tmp_path / "kept").write_bytes(b"old")
    target = Target(path, bool, "")
    for attempt in lambda: Target(path, bool, ""), lambda: target.write(b"new"):
        with pytest.raises(StrataError, match=r"cannot write .*kept': File too large") as caught, full_disk():
            attempt()
        assert not isinstance(caught.value, InputError)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_numpys_failure_to_write_names_the_file_and_the_cause(tmp_path):
    with pytest.raises(StrataError, match=r"'array': .*(full|too large)"), full_disk(), naming_failures("array"):
        np.zeros(1 << 16).tofile(tmp_path / "array")


def test_ctrl_c_leaves_no_draft(tmp_path):
    with pytest.raises(KeyboardInterrupt), Target(tmp_path / "new", bool, "").draft() as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Target("~/mon été", bool, "").write(b"text")
    assert read_text("~/mon été") == (tmp_path / "mon été").read_text() == "text"
    monkeypatch.setenv("STRATA_HOME", " ~/a b ")
    assert cache_directory() == tmp_path / "a b"
    monkeypatch.setenv("STRATA_HOME", "~no such user")
    assert cache_directory().name == "~no such user"
