"""Names, programs and events, written out so that every figure is known."""

from types import SimpleNamespace

import pytest

from ssmjax.profiling.breakdown import break_down
from ssmjax.profiling.events import Event, read_events
from ssmjax.profiling.phases import phase_of
from ssmjax.profiling.program import Program
from ssmjax.profiling.timeline import LONGEST

PROGRAM = Program("""HloModule jit_step, is_scheduled=true

%fused (p: f32[2]) -> f32[2] {
  %a = f32[2]{0} add(%p, %p), metadata={op_name="jit(step)/jvp(loss)/add"}
  %b = f32[2]{0} add(%a, %a), metadata={op_name="jit(step)/transpose(jvp(mlp))/add"}
  ROOT %c = f32[2]{0} add(%b, %b), metadata={op_name="jit(step)/transpose(jvp(mlp))/add"}
}

%body (q: f32[2]) -> f32[2] {
  ROOT %copy.2 = f32[2]{0} copy(%q)
}

%small (r: f32[2]) -> f32[2] {
  ROOT %negate.1 = f32[2]{0} negate(%r)
}

ENTRY %main (x: f32[2]) -> f32[2] {
  %copy.1 = f32[2]{0} copy(%x)
  %dot.1 = f32[2]{0} dot(%x, %x), metadata={op_name="jit(step)/jvp(mlp)/dot_general"}
  %fusion.1 = f32[2]{0} fusion(%x), kind=kLoop, calls=%fused
  %while.1 = f32[2]{0} while(%x), condition=%test, body=%body, metadata={op_name="jit(step)/jvp(scan)/while"}
  %call.1 = f32[2]{0} call(%x), to_apply=%small, metadata={op_name="jit(step)/jvp(scan)/while"}
  %all-reduce.1 = f32[2]{0} all-reduce(%x), metadata={op_name="jit(step)/(transpose(jvp(a))/mul:jvp(b)/add)"}
  %bitcast.1 = f32[2]{0} bitcast(%dot.1)
  ROOT %add.1 = f32[2]{0} add(%bitcast.1, %while.1), metadata={op_name="jit(step)/optimizer/add"}
}
""")


def event(name, start, end, **details):
    return SimpleNamespace(name=name, start_ns=start * 1e9, duration_ns=(end - start) * 1e9, stats=details.items())


def operation(name, start, end, **details):
    return event(name, start, end, **{"hlo_op": name, "hlo_module": "jit_step", **details})


def plane(name, lines):
    return SimpleNamespace(name=name, lines=[SimpleNamespace(name=key, events=it) for key, it in lines.items()])


@pytest.mark.parametrize(
    ("written", "name", "direction"),
    [
        ("jit(step)/jvp(block_1)/jit(_run_block)/Block/mlp/jit(relu)/max", "block_1/mlp", "forward"),
        ("jit(step)/transpose(jvp(block_0))/Block/attention/vmap(AB,BC->AC)/mul", "block_0/attention", "backward"),
        ("jit(step)/jvp(block_0)/attention/vmap()/transpose;Block/mlp/mul", "block_0/attention", "forward"),
        ("jit(step)/transpose(jvp(base))/checkpoint/rematted_computation/inputs/mul", "base/inputs", "backward"),
        ("jit(step)/while/body/closed_call/jvp(scan)/while/jit(step)/jvp(scan)/while/body/add", "scan", "forward"),
        ("jit(step)/while/body/optimizer/newton_schulz/transpose", "optimizer/newton_schulz", "optimizer"),
        ("jit(step)/(transpose(jvp(logits))/dot_general:jvp(loss)/reduce_sum)", "logits", "backward"),
        ("jit(step)/transpose(jvp(jit(_where)))/select_n", "other", "backward"),
        ("jit(step)/while/body/add", "unattributed", "unattributed"),
        ("state.params['head']", "unattributed", "unattributed"),
    ],
)
def test_a_name_gives_its_scopes_and_direction(written, name, direction):
    assert phase_of(written) == (name, direction)


def test_an_operation_without_a_name_takes_that_of_its_content_or_its_loop():
    assert PROGRAM.phase("fusion.1") == ("mlp", "backward")
    assert PROGRAM.phase("copy.2") == ("scan", "forward")
    assert PROGRAM.phase("copy.1") == PROGRAM.phase("absent") == ("unattributed", "unattributed")


def test_a_cpu_counts_each_operation_of_the_step_once_and_to_its_end():
    first = [operation("while.1", 0, 3), operation("copy.2", 1, 2), operation("call.1", 3, 4)]
    first += [operation("dot.1", 4, 5, _p=7), operation("dot.1", 5, 6, hlo_module="jit_decode", _p=8)]
    second = [event("end: dot.1", 6, 6, _c=8), event("end: dot.1", 9, 9, _c=7)]
    second += [operation("add.1", 0, 9, device_ordinal=1)]
    events = read_events([plane("/host:CPU", {"one": first, "two": second})], PROGRAM)
    assert events == [(1, 2, "copy.2"), (3, 4, "call.1"), (4, 9, "dot.1")]


@pytest.mark.parametrize(("late", "following"), [("dot.1", "add.1"), ("copy.2", "add.1"), ("copy.2", "copy.2")])
def test_a_late_mark_does_not_stretch_an_operation_past_what_waited_for_it(late, following):
    line = [operation(late, 0, 1, _p=7), operation("copy.1", 2, 3), operation(following, 4, 5)]
    line += [event(f"end: {late}", 9, 9, _c=7)]
    assert read_events([plane("/host:CPU", {"one": line})], PROGRAM)[0] == (0, 4, late)


def test_an_exchange_between_devices_is_a_phase_of_its_own():
    assert PROGRAM.phase("all-reduce.1") == ("communication", "backward")


def test_a_gpu_counts_the_kernels_of_its_streams():
    kernels = [operation("gemm", 1, 2, hlo_op="dot.1"), operation("fusion_1", 2, 3, hlo_op="command_buffer_2")]
    kernels += [operation("dot.1", 3, 4, hlo_module="jit_decode"), event("MemcpyH2D", 4, 5)]
    planes = [
        plane("/host:CPU", {"python": [operation("dot.1", 0, 1)]}),
        plane("/device:GPU:1", {"Stream #7(Compute)": [operation("add.1", 0, 1)]}),
        plane("/device:GPU:0", {"Stream #7(Compute)": kernels, "XLA Ops": [operation("dot.1", 1, 2)]}),
    ]
    assert read_events(planes, PROGRAM) == [(1, 2, "dot.1"), (2, 3, "fusion.1")]
    assert read_events([planes[0], plane("/device:GPU:0", {})], PROGRAM) == []


def test_a_tpu_counts_the_operations_within_the_steps_calls():
    calls = [event("jit_step(12)", 1, 5), event("jit_decode(13)", 6, 8)]
    operations = [event("%dot.1 = f32[2]{0} dot(%x, %x)", 1, 2), event("while.1", 2, 5), event("copy.2", 3, 4)]
    lines = {"XLA Modules": calls, "XLA Ops": [*operations, event("dot.1", 6, 7)], "Steps": [event("0", 1, 5)]}
    assert read_events([plane("/device:TPU:0", lines)], PROGRAM) == [(1, 2, "dot.1"), (3, 4, "copy.2")]


def test_overlapping_operations_split_their_time_and_the_shares_add_up():
    step = [(0, 2, "dot.1"), (1, 5, "fusion.1"), (5, 6, "add.1"), (7, 8, "copy.1")]
    events = [Event(start + offset, end + offset, name) for offset in (100, 110) for start, end, name in step]
    profile = break_down(events, PROGRAM, 2, 20, 2)
    expected = {"forward": 0.15, "backward": 0.35, "optimizer": 0.1, "unattributed": 0.1, "data": 0.1, "sync": 0.2}
    assert profile["shares"] == pytest.approx(expected)
    assert [profile[key] for key in ("step_seconds", "busy_seconds", "utilisation", "operations")] == [10, 7, 0.7, 4]
    assert profile["backward_over_forward"] == pytest.approx(3.5 / 1.5)
    assert profile["phases"][0] == {"name": "mlp", "direction": "backward", "seconds": 3.5, "share": 0.35}
    drawn = [(entry["start"], entry["seconds"], entry["lane"]) for entry in profile["timeline"]]
    assert drawn == [(0, 2, 0), (1, 4, 1), (5, 1, 0), (7, 1, 0)]
    hidden = break_down(events, PROGRAM, 2, 20, 15)["shares"]
    assert (hidden["data"], hidden["sync"]) == (0.3, 0)


def test_the_timeline_is_the_median_step_of_a_call_that_holds_several():
    events = [Event(0, 1, "copy.1")]  # before the loop
    for start, length in ((1, 9), (20, 1), (30, 3)):
        events += [Event(start, start + 1, "dot.1"), Event(start + 1, start + 1 + length, "add.1")]
    drawn = break_down(events, PROGRAM, 3, 40, 0)["timeline"]
    assert [(entry["name"], entry["seconds"]) for entry in drawn] == [("dot.1", 1), ("add.1", 3)]


def test_a_long_timeline_is_merged_and_bounded():
    def drawn(*names):
        events = [Event(n, n + 1, names[n % len(names)]) for n in range(3 * LONGEST)]
        return break_down(events, PROGRAM, 1, 3 * LONGEST, 0)["timeline"]

    assert [entry["seconds"] for entry in drawn("copy.2")] == [3 * LONGEST]
    assert len(drawn("dot.1", "add.1")) == LONGEST
