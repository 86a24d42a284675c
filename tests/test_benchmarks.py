"""The published figures agree with benchmarks/results.json. Nothing here measures anything."""

import re
import sys
from types import SimpleNamespace

import pytest
from harness import ROOT

import benchmarks
from benchmarks import __main__ as program
from benchmarks import compare, page, records, tables, timing

PUBLISHED = records.load(records.PUBLISHED)
ROWS = {records.key(record): record for record in PUBLISHED}
CAST = ROWS["kernels", "float32 to e4m3fn, 64M"]
MACHINE = CAST["machine"] | {"processor": "Another CPU"}


def test_the_pages_are_what_the_results_render():
    for path, text in page.texts(PUBLISHED).items():
        assert path.read_text(encoding="utf-8") == text


def test_every_headline_has_been_measured():
    assert page.HEADLINES.keys() <= ROWS.keys()


def test_a_row_with_no_peer_is_still_shown():
    assert "| float32 to e4m3fn, 64M | 123 ms" in tables.report(
        [CAST | {"seconds": 0.123, "peers": []}]
    )


def test_the_chart_has_the_labels_that_the_results_render(tmp_path):
    """Only the text is compared, since coordinates change with matplotlib's version."""
    page.draw_chart(PUBLISHED, path := tmp_path / "chart.svg")
    drawn, committed = (re.findall(r">([^<]+)</text>", x.read_text()) for x in (path, page.CHART))
    assert drawn
    assert drawn == committed


def test_the_readme_quotes_the_results():
    section, held = "beside llama.cpp", ", held to AVX2"
    names = [name for part, name in ROWS if part == section and not name.endswith(held)]
    expected = [ROWS[section, name + ending]["ratio"] for name in names for ending in ("", held)]
    speed = (ROOT / "README.md").read_text().split("\n## Speed\n")[1].split("\n## ")[0]
    assert re.findall(r"\d+\.\d\dx", speed) == [f"{x:.2f}x" for x in expected]


def test_samples_become_a_record_with_the_fastest_peer():
    times = {"ours": [1, 2, 3], "slow": [8, 8, 8], "fast": [4, 4, 4]}
    assert timing.summarize(times, [(1.5, ["slow", "fast", "not timed"])]) == {
        "seconds": 2,
        "spread": 0.25,
        "peers": [{"name": "fast", "seconds": 4, "spread": 0, "ratio": 2, "target": 1.5}],
    }


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Run the program on copies of the published files, as if it had measured `fresh`."""
    for module, name in ((records, "PUBLISHED"), (page, "PAGE"), (page, "TABLES"), (page, "CHART")):
        (tmp_path / name).write_bytes(getattr(module, name).read_bytes())
        monkeypatch.setattr(module, name, tmp_path / name)

    def run(fresh, *arguments):
        sections = SimpleNamespace(measure=lambda pattern, rounds: fresh)
        monkeypatch.setattr(benchmarks, "sections", sections, raising=False)
        monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, arguments)])
        program.main()

    return run


def test_a_partial_run_changes_only_its_own_records(bench):
    fresh = CAST | {"seconds": 0.123}
    bench([fresh], "float32 to e4m3fn", "--write")
    assert records.load(records.PUBLISHED) == [fresh if x is CAST else x for x in PUBLISHED]
    assert "| float32 to e4m3fn, 64M | 123 ms" in page.TABLES.read_text(encoding="utf-8")


def test_a_row_moves_to_the_machine_that_measured_it_last():
    fresh = CAST | {"machine": MACHINE}
    assert records.merge(PUBLISHED, [fresh]) == [*(x for x in PUBLISHED if x is not CAST), fresh]


def test_output_collects_runs_and_leaves_the_published_files_alone(bench, tmp_path):
    published = {path: path.read_bytes() for path in tmp_path.iterdir()}
    fresh, output = [record | {"machine": MACHINE} for record in PUBLISHED[:2]], tmp_path / "out"
    for record in fresh:
        bench([record], record["name"], "--output", output)
    assert records.load(output) == fresh
    bench(fresh[:1], "--output", output)  # a full run starts over
    assert records.load(output) == fresh[:1]
    assert published == {path: path.read_bytes() for path in published}


@pytest.mark.parametrize(
    ("slowdown", "peer_slowdown", "peer", "status"),
    [
        (1.05, 1, "JAX", 0),
        (0.5, 1, "JAX", 0),
        (2, 1, "JAX", 1),
        (2, 2, "JAX", 0),
        (2, 2, "fewbits", 1),
    ],
)
def test_compare_fails_on_a_slower_row(tmp_path, slowdown, peer_slowdown, peer, status):
    ratio = CAST["peers"][0]["ratio"] * peer_slowdown / slowdown
    peers = [CAST["peers"][0] | {"name": peer, "ratio": ratio}]
    fresh = CAST | {"seconds": CAST["seconds"] * slowdown, "peers": peers}
    records.save(records.merge(PUBLISHED, [fresh]), after := tmp_path / "after.json")
    assert compare.main([str(records.PUBLISHED), str(after)]) == status


def test_compare_covers_every_record():
    assert {row[:2] for row in compare.rows(PUBLISHED, PUBLISHED, 0.1)} == set(ROWS)
