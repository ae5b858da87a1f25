import json
import subprocess
import sys
from unittest import mock

import pytest

from cct_jax._support import isolation, settings
from cct_jax._support.errors import InputError
from cct_jax.config import RunConfig
from cct_jax.training import arithmetic
from cct_jax.workdir import Workdir
from tests.helpers import REPOSITORY
from tools.benchmark import benchmark
from tools.benchmarks import cases, measure, processes, programs, table, traffic


def test_counts_the_dits_arithmetic():
    frames, cells, width, depth = 8 * 32, 64, 256, 11
    per_token = depth * (16 * width**2 + 2 * (cells + 32) * width) + 2 * 192 * width
    per_frame = 256 * 4 * width + 4 * width**2 + (9 * depth + 2) * width**2
    config = settings.replace(RunConfig(), {"model.backbone": "dit"})
    assert measure.forward_flops(config) == 2 * frames * (cells * per_token + per_frame)


def test_counts_convolutions():
    import jax

    def convolve(x, kernel):
        return jax.lax.conv(x, kernel, (2, 2), "SAME")

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(2, 5, 8, 8), (7, 5, 3, 3)]]
    traced = jax.make_jaxpr(jax.jit(convolve))(*shapes)
    assert arithmetic._flops(traced.jaxpr) == 2 * (2 * 7 * 4 * 4) * (5 * 3 * 3)


@pytest.mark.parametrize("size", cases.SIZES)
def test_every_case_has_valid_settings(size):
    config = settings.replace(RunConfig(), cases.SIZES[size])
    for group in cases.GROUPS.values():
        for variants in group(REPOSITORY).values():
            for case in variants.values():
                assert settings.replace(config, case.changes).data.name == "maze"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": ["step"]}, "choose from steps"),
        ({"size": "huge"}, "choose from paper"),
        ({"reference": REPOSITORY}, "not a Diffusion Forcing checkout"),
        ({"jobs": 0}, "--jobs"),
        ({"only": "nothing"}, "no case"),
        ({"changes": {"data.windw": 8}}, "did you mean data.window"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(options, message):
    with pytest.raises(InputError, match=message):
        benchmark(**options)


def test_counts_launches_bytes_and_spills():
    program = """
%fused (a: f32[9]) -> f32[9] {
  ROOT %inside = f32[9]{0} negate(%a)
}
ENTRY %main (x: bf16[4,8]) -> f32[4] {
  %x = bf16[4,8]{1,0} parameter(0)
  %flat = bf16[32]{0} bitcast(%x)
  %pair.1 = (f32[4]{0}, pred[2]{0}, u8[99]{0}) custom-call(%flat, %flat), custom_call_target="k"
  %first = f32[4]{0} get-tuple-element(%pair.1), index=0
  ROOT %out = f32[4]{0} fusion(%first), kind=kLoop, calls=%fused
}"""
    assert list(traffic.launches(program)) == [64 + 16 + 2, 16 + 16]  # u8 is a library's scratch
    report = (
        "8 bytes stack frame, 20 bytes spill stores, 36 bytes spill loads\nUsed 255 registers\n"
        "(C7512) Potential Performance Loss: wgmma.mma_async instructions are serialized due to\n"
        "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\nUsed 80 registers\n"
    )
    assert traffic.read_ptxas(report) == {"kernels": 2, "most_spilled_bytes": 36, "serialised": 1}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("row", "limits"),
    [
        ("U-Net gradient", {"bytes_moved": 48e9, "temporary_bytes": 6 * 2**30}),
        ("U-Net forward", {"bytes_moved": 16e9}),
        ("DiT gradient", {"bytes_moved": 13e9, "launches": 550}),
        ("DiT forward", {"bytes_moved": 1.6e9}),
    ],
)
def test_traffic_on_an_h100_is_within_its_budget(row, limits):
    pytest.importorskip("jax_plugins")
    (found,) = benchmark(["traffic"], only=f"{row}: as set")["rows"]
    assert found["kernels"] > 0
    for name, limit in (limits | {"most_spilled_bytes": 64, "serialised": 0}).items():
        assert found[name] <= limit, name


def test_the_table_compares_each_row_with_its_baseline():
    hardware = {"device": "card", "devices": 2, "processor": "chip", "cores": 4}
    hardware |= {"precision": "bf16", "peak_flops": 1e12, "versions": {"jax": "1"}}
    rows = [
        {"variant": "ours", "seconds": 0.5, "flops": 2.5e11, "devices": 2},
        {"variant": "theirs", "seconds": 1.5},
        {"variant": "broken", "error": "a|b\ntraceback"},
    ]
    rows = [row | {"title": "step", "peak_bytes": 2**29} for row in rows]
    assert table.markdown({"hardware": hardware, "rows": rows}).splitlines()[-3:] == [
        "| step | ours | 500 ms |  | 0.50 GiB | 25% |  |",
        "|  | theirs | 1.50 s | 3.00 | 0.50 GiB |  |  |",
        r"|  | broken | failed |  |  |  | a\|b |",
    ]


def test_counting_times_no_matmul_and_keeps_a_row_that_failed():
    hardware = measure.hardware(RunConfig(), seconds=None)
    rows = [{"title": "step", "variant": "wide", "error": "too wide"}]
    assert hardware["peak_flops"] is None
    text = table.markdown({"hardware": hardware, "rows": rows})
    assert text.splitlines()[-1] == "| step | wide | failed |  |  |  |  | too wide |"


def test_a_row_that_lacked_memory_beside_others_runs_again_alone(monkeypatch):
    full = isolation.Failure("raised", "OutOfMemoryError: CUDA out of memory")
    beside_others = {
        "fits": {"seconds": 1},
        "large": full,
        "killed": isolation.Failure("crashed", "exit code -9"),
        "wrong": isolation.Failure("raised", "KeyError"),
        "huge": full,
    }
    alone = {"large": {"seconds": 2}, "killed": {"seconds": 3}, "huge": full}

    def side_by_side(jobs, at_once, *limits):
        return ((beside_others if at_once > 1 else alone)[job.args[0].function] for job in jobs)

    monkeypatch.setattr(processes, "side_by_side", side_by_side)
    rows = [measure.Case(name, cases.DIT if name == "fits" else {}) for name in beside_others]
    assert sorted(processes.run(rows, RunConfig(), 0, at_once=2, environment={})) == [
        *[(index, {"seconds": index + 1}) for index in range(3)],
        (3, {"error": "KeyError"}),
        (4, {"error": full.message}),
    ]


def test_the_scoring_row_has_the_clips_that_its_note_claims(tmp_path):
    config = settings.replace(RunConfig(), cases.SIZES["cpu"])
    with mock.patch.object(programs, "_command", return_value={}):
        note = programs.evaluate(measure.Bench(config, 0, tmp_path))["note"]
    rollout = Workdir(tmp_path / "run").load_config().rollout
    assert f"{rollout.num_clips} clips of {rollout.horizon} frames" in note


def run_tool(tmp_path, *flags):
    out = tmp_path / "speed.json"
    command = [sys.executable, REPOSITORY / "tools" / "benchmark.py", "--size=tiny", "--seconds=0"]
    done = subprocess.run([*command, f"--out={out}", *flags], capture_output=True, text=True)
    assert out.exists(), done.stderr
    return done, json.loads(out.read_text())


@pytest.mark.slow
def test_a_tiny_run_from_the_command_line(tmp_path):
    done, results = run_tool(tmp_path, "rollout", "--only=DiT", "--config.data.window=6")
    assert done.returncode == 0, done.stderr
    assert [row["variant"] for row in results["rows"]] == ["cache on", "cache off"]
    assert all(row["seconds"] > 0 and row["peak_bytes"] > 2**20 for row in results["rows"])
    assert results["hardware"]["device"] == "cpu"
    assert results["settings"]["data.window"] == "6"
    assert done.stdout == table.markdown(results) + "\n"


@pytest.mark.slow
def test_what_needs_a_card_is_refused_without_one():
    with pytest.raises(InputError, match="need a Hopper GPU"):
        benchmark(["kernel"], size="tiny")


@pytest.mark.slow
def test_a_row_that_fails_is_kept_and_fails_the_command(tmp_path):
    done, results = run_tool(
        tmp_path,
        "shapes",
        "--only=DiT DDIM step by shape: data.window=16",
        "--config.data.window=32",
        "--config.data.context=20",
    )
    assert done.returncode == 1
    assert "must be less than data.window" in results["rows"][0]["error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("steps:train_step", {}),
        ("loops:real", {}),
        ("loops:host_alone", {"stored": False}),
        ("loops:host_alone", {"stored": True}),
        ("steps:sampling_step", {}),
        ("steps:rollout", {"from_file": True}),
        ("steps:stream", {}),
        ("steps:probe", {}),
        ("programs:rollout", {"warm": False}),
        ("programs:evaluate", {}),
        ("programs:score", {"suffix": "mp4"}),
        ("programs:import_checkpoint", {}),
        ("peers:train_step", {"reference": None, "compiled": False}),
        ("peers:sampling_step", {"reference": None, "compiled": False}),
    ],
)
def test_each_kind_of_case_runs(monkeypatch, function, options):
    if function.startswith("peers"):
        pytest.importorskip("torch")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    config = settings.replace(RunConfig(), cases.SIZES["tiny"])
    turns, parent = [], mock.Mock()
    parent.send = turns.append
    monkeypatch.setattr(isolation, "_parent", parent)
    backbone = {} if "import" in function else cases.DIT
    figures = measure.run(measure.Case(function, backbone, options), config, seconds=0)
    assert figures["peak_bytes"] > 2**20
    assert figures["seconds"] > 0
    assert turns, "it was timed while other rows may have been compiling"
