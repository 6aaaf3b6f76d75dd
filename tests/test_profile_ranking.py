"""Reading our profiles, ds4's hotlists and Strata's profiles, whole and damaged."""

import os
import random
import struct
import tracemalloc
import zlib
from dataclasses import replace

import numpy as np
import pytest

from strata_core.experts.profiles.profile import MAGIC, decode_profile, encode_profile
from strata_core.experts.profiles.ranking import read_ranking
from strata_core.util.errors import InputError
from strata_core.weights.experts import ExpertSet

EXPERTS = ExpertSet({1: None, 2: None}, count=4, hidden=32, width=32, top_k=2, tensor_names=frozenset())
HOTTEST = [(2, 2), (1, 3), (1, 1), (1, 0), (2, 0)]
# As the first release wrote it. Every later one must read it, so never make it again.
VERSION_1 = bytes.fromhex(
    "897374726174612070726f66696c650a0100000002000000040000000200000002000000020000000500000074696ec3bd780163"
    "6480002628fd8219c2d8c18d2a0e936784aac34543a519d0d5a38bc3f810fa823d847e00a561b25fa07c983c4cfc075c1dc8b9cc"
    "0c8c40fbfeff67009200714a096f"
)
BODY = 49  # where its zlib stream starts
HOTLIST = """# ds4 expert hotlist v1
# model Tiný
# layers 3
# experts 4
# columns: layer expert hits weight
2 2 2 1.5
1 3 2 1.25
1 1 1 0.5
1 0 1 0.25
2 0 1 0.25
1 2 0 0
0 0 0 0
"""


def strata_profile(pairs, version=1, layers=3, experts=4, ranked=None):
    ranks = [pairs.index(pair) if pair in pairs else -1 for pair in np.ndindex(3, 4)]
    header = b"STRP" + struct.pack("<5I", version, layers, experts, 2, len(pairs) if ranked is None else ranked)
    return header + np.array(pairs, "<u2").tobytes() + np.array(ranks, "<i4").tobytes()


def header(version=1, layers=2, experts=4, top_k=2, kept=2, choices=2, name_bytes=0):
    return MAGIC + struct.pack("<7I", version, layers, experts, top_k, kept, choices, name_bytes)


def altered(**fields):
    arrays = {name: np.array(value) for name, value in fields.items()}
    return encode_profile(replace(decode_profile(VERSION_1, ""), **arrays))


@pytest.fixture
def read(tmp_path):
    def from_content(content):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_ranking(tmp_path / "file", EXPERTS)

    return from_content


def test_version_1_still_opens():
    profile = decode_profile(VERSION_1, "")
    assert (profile.model, profile.top_k, profile.layers.tolist()) == ("tiný", 2, [1, 2])
    assert profile.expert_bytes.tolist() == [1000, 3000]
    assert (profile.tokens.tolist(), profile.prompt_tokens.tolist()) == ([2, 2], [1, 1])
    assert profile.hits.tolist() == [[1, 1, 0, 2], [1, 0, 2, 0]]
    assert profile.weights.tolist() == [[0.25, 0.5, 0, 1.25], [0.25, 0, 1.5, 0]]
    assert profile.recent.tolist() == [[[3, 0], [3, 1]], [[2, -1], [0, 2]]]


SAME = {
    "ours": VERSION_1,
    "Strata's": strata_profile(HOTTEST),
    "Strata's, in bytes": bytes.fromhex(
        "53545250 01000000 03000000 04000000 02000000 05000000 02000200 01000300 01000100 01000000 02000000"
        "ffffffff ffffffff ffffffff ffffffff 03000000 02000000 ffffffff 01000000 04000000 ffffffff 00000000 ffffffff"
    ),
    "Strata's with a repeat": strata_profile([*HOTTEST, (1, 3)]),
    "Strata's with no table": strata_profile(HOTTEST)[:-48],
    "hotlist": HOTLIST,
    "CRLF": HOTLIST.replace("\n", "\r\n"),
    "CR": HOTLIST.replace("\n", "\r"),
    "tabs": HOTLIST.replace(" ", "\t"),
    "capitals": HOTLIST.upper(),
    "blank lines and indents": "\n" + HOTLIST.replace("\n", " \n\n \t\n  "),
    "no last newline": HOTLIST.partition("\n1 2 0")[0],
    "no header": HOTLIST.partition("weight\n")[2],
    "three columns or five": HOTLIST.replace(" 1.5", "").replace("1.25", "1,25 # note"),
    "a repeat": HOTLIST + "2 2 9 9\n",
    "only routed layers counted": HOTLIST.replace("layers 3", "layers 2"),
    **{name: ("\ufeff" + HOTLIST).encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be")},
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_reads_the_same(read, form):
    assert read(SAME[form]) == HOTTEST


REFUSED = {
    r"line 13 of .*'3 0 1 0.5', is for another model": HOTLIST + "3 0 1 0.5\n",
    r"line 13 of .*'0 0 1', is for another model": HOTLIST + "0 0 1\n",
    r"line 14 of .*'1 4 7', is for another model": HOTLIST.replace("experts 4", "experts 8") + "\r\n1 4 7\r\n",
    r"line 4 of .*'# experts 3', is for another model": HOTLIST.replace("experts 4", "experts 3"),
    r"line 3 of .*'# layers 43', is for another model": HOTLIST.replace("layers 3", "layers 43"),
    r"line 4 of .*'# EXPERTS 3', is for another model": HOTLIST.replace("experts 4", "EXPERTS 3"),
    r"'# DS4 .* V2', .*only v1": HOTLIST.upper().replace("V1", "V2"),
    r"line 1 of .*only v1": HOTLIST.replace("v1", "v2"),
    r"'1 2', is not a row": "1 2\n3\n",
    r"'1 2 0.5', is not a row": "1 2 0.5",
    r"'1 -1 2', is not a row": "1 -1 2",
    r"'9{60}', is not a row": "9" * 5000 + " 1 1",
    "has no rows": "",
    "more than 524,288 lines": "#\n" * 600_000,
    "NUL bytes": b"GGUF\3\0\0\0",
    "Strata profile .* has version 2": strata_profile(HOTTEST, version=2),
    "another model, with 512 experts in each of 48 layers": strata_profile(HOTTEST, layers=48, experts=512),
    "ranks 4,294,967,295 of 12": strata_profile(HOTTEST, ranked=2**32 - 1),
    "has 91 bytes, and needs 92": strata_profile(HOTTEST)[:-1],
    "pair 2 of .* is layer 1, expert 4": strata_profile([(1, 0), (1, 4)]),
    "has version 2, and this release": header(version=2),
    "another model, 'tiný'": altered(layers=[0, 1]),
    "cut short": VERSION_1[:-1],
    "longer than": VERSION_1 + b"\0",
    "do not decompress": VERSION_1[:-1] + b"\xff",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(read, cause):
    with pytest.raises(InputError, match=cause):
        read(REFUSED[cause])


@pytest.mark.parametrize(
    "fields",
    [
        {"layers": [2, 1]},
        {"expert_bytes": [0, 0]},
        {"tokens": [1, 1]},
        {"hits": np.full((2, 4), -1)},
        {"weights": np.full((2, 4), np.nan)},
        {"recent": np.full((2, 2, 2), 4)},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_impossible_numbers_are_refused(read, fields):
    with pytest.raises(InputError, match="out of range"):
        read(altered(**fields))


def test_absurd_sizes_are_refused_without_taking_the_memory(tmp_path):
    fields = "layers", "experts", "top_k", "kept", "choices", "name_bytes"
    contents = [header(**{field: 2**32 - 1}) + VERSION_1[BODY:] for field in fields]
    contents += header(kept=1 << 21) + VERSION_1[BODY:], header() + zlib.compress(bytes(20 << 20))
    for number, content in enumerate([*contents, MAGIC, b"STRP", b"1 1 1\n"]):
        (tmp_path / str(number)).write_bytes(content)
        if content not in contents:
            os.truncate(tmp_path / str(number), 1 << 30)  # sparse
    tracemalloc.start()
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"impossible sizes|cut short|larger than"):
            read_ranking(path, EXPERTS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path, tmp_path / "absent", "", "a\0b", 0):
        with pytest.raises(InputError):
            read_ranking(path, EXPERTS)


def test_random_damage_gives_a_usable_ranking_or_one_line(read):
    rng, outcomes = random.Random(0), set()
    pieces = b"", b"\0", b"\1", b"\xff\xff\xff\xff", b"7", b"-", b"\r", b"\x1b", "\u2028".encode(), "\u0663".encode()

    def damaged(data):
        at, piece = rng.randrange(len(data)), rng.choice(pieces)
        return data[:at] + piece + data[at + rng.choice((0, len(piece), len(piece), len(data))) :]

    for _ in range(150):
        inside = VERSION_1[:BODY] + zlib.compress(damaged(zlib.decompress(VERSION_1[BODY:])))
        for content in inside, *map(damaged, (VERSION_1, SAME["Strata's"], SAME["utf-8"], SAME["utf-16-le"])):
            try:
                ranking = read(content)
            except InputError as error:
                assert str(error).isprintable()
                outcomes.add("refused")
            else:
                assert len(set(ranking)) == len(ranking)
                assert all(layer in (1, 2) and 0 <= expert < 4 for layer, expert in ranking)
                outcomes.add("read")
    assert outcomes == {"read", "refused"}
