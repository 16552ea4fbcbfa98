"""Scopes and fences, read from the kernels' PTX. On one GPU a wrong one does no harm that shows.

Line info ties each instruction to the functions that it was inlined from. A fence is checked on
the control-flow graph: no path may lead from one kind of access to another without it.
"""

import functools
import re
import shutil
from dataclasses import dataclass

import pytest

from hybrid_ep.jit import emit_ptx, spec
from hybrid_ep.runtime.resources import resource_dir
from tests.device.specs import FAMILIES, NORMAL, spec_for

LOCATION = re.compile(r"\.loc\s+([\d ]+)(?:, function_name (\S+), inlined_at (.+))?")


@dataclass(eq=False)
class Instruction:
    guard: str  # As in "@!%p7", or empty.
    opcode: str
    operands: list[str]
    functions: tuple[str, ...]  # With their classes and namespaces, innermost first.

    def __str__(self):
        return f"{self.opcode} in {' < '.join(self.functions)}"


def matching(opcode, inside=None, outside=()):
    """A test for instructions, by a pattern for the opcode and the functions around them."""

    def test(instruction):
        functions = set(instruction.functions)
        return (
            re.match(opcode, instruction.opcode) is not None
            and (inside is None or not functions.isdisjoint(inside))
            and functions.isdisjoint(outside)
        )

    return test


def names_in(symbol):
    """The parts of a mangled function's name, innermost first. A lambda gives its function's."""
    rest, names = re.sub(r"^_Z+N?K?", "", symbol), []
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        names.append(rest[length.end() : end])
        rest = rest[end:]
    return tuple(name for name in reversed(names) if name != "hep")


class Program:
    """All functions of a PTX file, as one list of instructions with the edges between them."""

    def __init__(self, ptx):
        self.instructions, self._labels = [], {}
        self._parse(ptx)
        self.after = {instruction: [] for instruction in self.instructions}
        self.before = {instruction: [] for instruction in self.instructions}
        for number, instruction in enumerate(self.instructions):
            for target in self._targets(number, instruction):
                self.after[instruction].append(self.instructions[target])
                self.before[self.instructions[target]].append(instruction)

    def find(self, test):
        return list(filter(test, self.instructions))

    def reached(self, start, fence):
        """What may run after `start` with no `fence` in between."""
        seen, pending = set(), [start]
        while pending:
            for following in self.after[pending.pop()]:
                if following not in seen and (following.guard or not fence(following)):
                    seen.add(following)
                    pending.append(following)
        return seen

    def require(self, fence, after, before):
        starts, ends = self.find(after), set(self.find(before))
        assert starts and ends, "the rule matches nothing: was a function renamed?"
        fences = set(self.find(fence))
        for start in starts:
            unfenced = sorted(map(str, self.reached(start, fences.__contains__) & ends))
            assert not unfenced, f"nothing orders {start} before {unfenced[0]}"

    def branches_to(self, instruction):
        """Each branch that leads straight to `instruction`, with its first step there."""
        for earlier in self.before[instruction]:
            if earlier.opcode.startswith("bra") and earlier.guard:
                yield earlier, instruction
            else:
                yield from self.branches_to(earlier)

    def alternative(self, branch, taken):
        """What runs up to the next branch, if `branch` goes the other way."""
        (other,) = (target for target in self.after[branch] if target is not taken)
        found = [other]
        while len(self.after[found[-1]]) == 1:
            found.append(self.after[found[-1]][0])
        return found

    def needs_equality(self, branch, taken):
        """Whether `branch` goes that way when two values match."""
        jumped = taken is self.after[branch][0]
        predicate = branch.guard.lstrip("@!")
        earlier = reversed(self.instructions[: self.instructions.index(branch)])
        test = next(other for other in earlier if other.operands[:1] == [predicate])
        assert re.match(r"setp\.(eq|ne)\.", test.opcode), f"cannot read the condition {test}"
        return (jumped != ("!" in branch.guard)) == (".eq." in test.opcode)

    def _parse(self, ptx):
        strings = {
            label: names_in(bytes(map(int, re.findall(r"(?<![b\d])\d+", data))).decode())
            for label, data in re.findall(r"(\$L__info_string\d+):\n((?:\.b8 .*\n)+)", ptx)
        }
        # A place in the source stands for the inlining in which it was last mentioned.
        places, outermost, functions = {}, (), ()
        for line in re.sub(r"//.*", "", ptx).splitlines():
            line = line.strip()
            if header := re.match(r"(?:\.\w+ +)*\.(?:entry|func) .*?(\w+)\($", line):
                outermost = names_in(header[1]) or (header[1],)
            elif loc := LOCATION.match(line):
                place, name, caller = loc.groups()
                functions = strings[name] + places.get(caller, ()) if name else outermost
                places[place] = functions
            elif label := re.fullmatch(r"(\$L__BB\w+):", line):
                self._labels[label[1]] = len(self.instructions)
            elif parts := re.fullmatch(r"(@\S+)?\s*([a-z][\w.:]*)\s*(.*);", line):
                guard, opcode, operands = parts.groups("")
                operands = re.split(r",\s*", operands)
                self.instructions.append(Instruction(guard, opcode, operands, functions))

    def _targets(self, number, instruction):
        """A branch's target comes first."""
        kind = instruction.opcode.split(".")[0]
        assert kind != "brx", "jump tables are not followed"
        if kind == "bra":
            yield self._labels[instruction.operands[0]]
        if instruction.guard or kind not in ("bra", "ret", "exit", "trap"):
            yield number + 1


BULK_LOAD = r"cp\.async\.bulk\.shared"
BULK_STORE = r"cp\.async\.bulk\.global"
STORES_READ = matching(r"cp\.async\.bulk\.wait_group")
STORES_LANDED = matching(r"cp\.async\.bulk\.wait_group$")
SHARED_FENCE = matching(r"fence\.proxy\.async\.shared")
GLOBAL_FENCE = matching(r"fence\.proxy\.async\.global")
RELEASE = matching(r"st\.release")
TRANSPORT = ("ibgda",)
DISPATCHES, COMBINES = FAMILIES[::2], FAMILIES[1::2]


def only(families):
    def mark(check):
        check.families = families
        return check

    return mark


def check_scopes(program, family, bypass="gpu"):
    """Only a signal from a GPU to itself may be narrower than `sys`."""
    expected = {
        "load_signal": {f"ld.acquire.{bypass}", "ld.acquire.sys"},
        "set_flag": {f"st.release.{bypass}", "st.release.sys"},
        "fail": {"st.release.sys"},
        "report_skip": {"ld.relaxed.sys", "st.release.sys"},
    }
    if family in NORMAL:
        expected["signal_progress"] = {f"st.release.{bypass}"}
        expected["publish_to_node"] = {"fence.acq_rel.sys", "st.relaxed.sys"}
    if family == "dispatch":
        expected["report_counts"] = {"st.release.sys"}
    if family.endswith("dispatch"):
        expected["summarise"] = {"ld.relaxed.sys", "st.release.sys"}

    found = {function: set() for function in expected}
    for signal in program.find(matching(r"(ld|st|fence)\.\w+\.(gpu|sys)", outside=TRANSPORT)):
        operation = ".".join(signal.opcode.split(".")[:3])
        owner = next((name for name in signal.functions if name in expected), None)
        if owner:
            found[owner].add(operation)
        else:
            assert operation.endswith("sys"), f"{signal} is too narrow"
    assert found == expected


def check_bypass_stays_on_the_gpu(program, family):
    """Where the code chooses a scope, the narrow one is for a peer that equals this rank.

    Where the compiler has proved that the peer is this rank, no choice is left.
    """
    choosers = ("load_signal", "set_flag")
    wide = matching(r"\w+\.\w+\.sys", inside=choosers)
    narrow = program.find(matching(r"\w+\.\w+\.gpu", inside=choosers))
    ways = [(signal, way) for signal in narrow for way in program.branches_to(signal)]
    chosen = [(signal, way) for signal, way in ways if any(map(wide, program.alternative(*way)))]
    assert chosen
    for signal, way in chosen:
        assert program.needs_equality(*way), f"{signal} serves other ranks"


def check_the_link_model_costs_nothing(program, family):
    assert not [str(found) for found in program.instructions if "model" in found.functions]


def check_no_load_skips_coherence(program, family):
    """An acquire does not refresh the read-only cache."""
    assert not list(map(str, program.find(matching(r"ld\.global\.nc", outside=TRANSPORT))))


@only(NORMAL)
def check_signal_warp_fences_before_it_tells_peers(program, family):
    program.require(
        matching(r"fence\.acq_rel\.sys"),
        after=matching(r"ld\.acquire\.cta", inside=["signal_progress"]),
        before=matching(r"st\.relaxed", inside=["publish_to_node"]),
    )


@only(DISPATCHES)
def check_lanes_leave_a_slot_before_tma_takes_it(program, family):
    users = ("cast_slot", "count_tokens", "receive_routing")
    program.require(
        SHARED_FENCE,
        after=matching(r"(ld|st|atom)\.shared", inside=users),
        before=matching(f"{BULK_LOAD}|{BULK_STORE}"),
    )
    readers = matching(r"ld\.shared", inside=("receive_scales", "receive_weight"))
    program.require(SHARED_FENCE, after=readers, before=matching(BULK_LOAD))


def check_only_dispatch_uses_tma(program, family):
    """So a combine needs no fence between proxies, and a release covers all its stores."""
    assert bool(program.find(matching(f"{BULK_LOAD}|{BULK_STORE}"))) == family.endswith("dispatch")


@only(COMBINES)
def check_a_stripe_lands_before_it_is_read(program, family):
    program.require(
        matching(r"cp\.async\.wait_group"),
        after=matching(r"cp\.async\.commit_group"),
        before=matching(r"ld\.shared", inside=["Stripe"]),
    )


@only(DISPATCHES)
def check_stores_leave_a_slot_before_it_is_refilled(program, family):
    program.require(STORES_READ, after=matching(BULK_STORE), before=matching(BULK_LOAD))


@only(DISPATCHES)
def check_tma_loads_follow_the_acquire(program, family):
    """A normal call's notifies bring no rows."""
    program.require(
        GLOBAL_FENCE,
        after=matching(r"ld\.acquire\.(gpu|sys)", outside=("exchange_notifies", *TRANSPORT)),
        before=matching(BULK_LOAD),
    )


@only(DISPATCHES)
def check_tma_stores_land_before_the_release(program, family):
    program.require(GLOBAL_FENCE, after=STORES_LANDED, before=RELEASE)
    for_peers = matching(BULK_STORE, inside=("stage", "stage_channel"))
    program.require(STORES_LANDED, after=for_peers, before=RELEASE)


def check_requests_are_written_before_the_nic_hears_of_them(program, family):
    fence = matching(r"fence\.acq_rel", ["SendQueue"])
    written, published = matching(r"st\.", ["WqeWriter"]), matching(r"atom.*cas", ["publish"])
    program.require(fence, after=written, before=published)
    record, doorbell = (
        matching(rf"st\.{kind}", ["ring_doorbell"]) for kind in ("volatile", "relaxed")
    )
    program.require(fence, after=record, before=doorbell)


CHECKS = [check for name, check in globals().items() if name.startswith("check_")]


@functools.cache
def real(family, bypass="gpu"):
    return Program(emit_ptx(spec_for(family, "ibgda", bypass=bypass)))


@pytest.mark.parametrize(
    ("family", "check"),
    [(family, check) for check in CHECKS for family in getattr(check, "families", FAMILIES)],
)
def test_the_kernels(family, check):
    check(real(family), family)


@pytest.mark.parametrize("family", ["combine", "low_latency_dispatch"])
def test_a_file_may_widen_the_bypass(family):
    check_scopes(real(family, "sys"), family, bypass="sys")


# Each fault is a check that must catch it, a header, and a pattern there with its replacement. The
# faults of one build are for different checks to catch, which spares the compiler some runs.
MUTANTS = {
    "combine": [
        (check_bypass_stays_on_the_gpu, "common/block.cuh", "writer == ", "writer != "),
        (
            check_signal_warp_fences_before_it_tells_peers,
            "common/progress.cuh",
            r"ptx::fence<kNvlink>\(\);",
            "",
        ),
        (check_a_stripe_lands_before_it_is_read, "common/reduce.cuh", r"ptx::async_wait<.*;", ""),
    ],
    "dispatch": [
        (
            check_tma_loads_follow_the_acquire,
            "common/progress.cuh",
            r"ptx::fence_async_global\(\);",
            "",
        ),
        (check_scopes, "notify/exchange.cuh", "store_release<kNvlink>", "store_release<kBypass>"),
        (
            check_tma_stores_land_before_the_release,
            "normal/stage.cuh",
            r"(?s)(.*)worker\.settle\(\);",
            r"\1",
        ),
    ],
    "low_latency_dispatch": [
        (check_scopes, "notify/scan.cuh", "<Scope::sys>", "<Scope::gpu>"),
        (
            check_tma_loads_follow_the_acquire,
            "low_latency/slots.cuh",
            r"ptx::fence_async_global\(\);",
            "",
        ),
        (
            check_stores_leave_a_slot_before_it_is_refilled,
            "common/copy.cuh",
            r"ptx::bulk_wait_read\(\);",
            "",
        ),
        (
            check_lanes_leave_a_slot_before_tma_takes_it,
            "normal/stage.cuh",
            r"worker\.hand_to_tma\(\);",
            "",
        ),
        (
            check_tma_stores_land_before_the_release,
            "common/copy.cuh",
            r"(ptx::bulk_wait_written\(\);)\s*ptx::fence_async_global\(\);",
            r"\1",
        ),
    ],
}


@pytest.mark.parametrize("family", MUTANTS)
def test_the_checks_catch_faults(family, tmp_path, monkeypatch):
    sources = shutil.copytree(resource_dir("csrc"), tmp_path / "csrc")
    for _, header, pattern, replacement in MUTANTS[family]:
        text, changes = re.subn(pattern, replacement, (sources / header).read_text())
        assert changes, f"{header} no longer holds {pattern}"
        (sources / header).write_text(text)
    monkeypatch.setattr(spec, "resource_dir", lambda name: sources)
    program = Program(emit_ptx(spec_for(family, "ibgda")))
    for check, *_ in MUTANTS[family]:
        with pytest.raises(AssertionError) as caught:
            check(program, family)
        assert "matches nothing" not in str(caught.value)
