"""The thread pool's scheduler, as generated code that never takes the GIL.

A job is a number of tasks, each a call of `task(arguments, parameters, index, scratch)`. The caller
and its helpers claim indices from one counter, so a helper that is slow to wake costs nothing: the
caller never waits for a worker that has not started. It does wait for all of an OpenMP team, and
for a worker that was preempted in a task, and reports such a stall.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.shared.types import I32, I64, PTR, U8, U32, U64
from fewbits.backends.shared.values import minimum, select

LINE = 128  # bytes between words that different cores write: two lines, as prefetch pairs them

# Each worker has a mailbox: its state, then at these offsets its lock and the posted `_Run`.
IDLE, ASLEEP, POSTED, WORKING = range(4)
LOCK, RUN = 8, 16

# The line before the mailboxes has a busy flag, and then the nanoseconds of the last stall.
STALL = 8
SHORTEST_STALL = 500_000  # nanoseconds: longer than waking a thread, shorter than a time slice

# Polls before a worker sleeps: about 0.3 ms on Zen 3, enough to bridge the Python between calls.
_POLLS = 1 << 14
_CPU_SET_BYTES = 128


class System(Record):
    """The addresses that cached code cannot embed. A function that the system lacks is null."""

    drain = Field(PTR)
    mailboxes = Field(PTR)  # a shared line, then a mailbox per worker, LINE bytes apart
    acquire_lock = Field(PTR)
    release_lock = Field(PTR)
    thread_id = Field(PTR)
    sched_yield = Field(PTR)
    sched_getcpu = Field(PTR)
    sched_getaffinity = Field(PTR)
    sched_setaffinity = Field(PTR)
    clock_gettime = Field(PTR)
    monotonic_clock = Field()  # its CLOCK_MONOTONIC
    time = Field(PTR)


class JobHeader(Record):
    """The start of a job's record. The kernel's parameters follow it in memory."""

    task = Field(PTR)
    tasks = Field()
    bundle = Field()  # tasks that are claimed at once
    scratch_size = Field()
    may_pause = Field()  # about once a second, so that Python can see a signal
    cancelled = Field()  # which Python may set while the job runs

    def is_cancelled(self) -> Value:
        return (self.address + self.offset_of("cancelled")).atomic_load().ne(0)


class _Run(Record):
    """One launch, on the caller's stack."""

    system = Field(PTR)
    job = Field(PTR)
    arguments = Field(PTR)
    scratch = Field(PTR)
    threads = Field()
    caller = Field()
    caller_cpu = Field()  # negative if there is no need, or no way, to know
    deadline = Field()  # in seconds, or 0 for none


_NEXT_TASK, _NEXT_THREAD, _FLAGS = LINE, LINE + 8, LINE + 16
_WORKED = 2 * LINE  # the nanoseconds that the caller spent on tasks
_PAUSED = 1 << 61  # stored as the next task's index, it ends all claims


def exit_if_cancelled(parameters: Value) -> None:
    """Emit a return if the job has been cancelled, for a loop that may run for seconds."""
    with parameters.f.when(
        JobHeader(parameters + -JobHeader.layout.size).is_cancelled(), rare=True
    ):
        parameters.f.exit()


def now(f: Function, system: System, wanted: Value) -> Value:
    """The time in nanoseconds, or 0 if it is not wanted or the system has no such clock."""
    time, timespec = f.variable(0), f.stack(I64[2])
    with f.when(wanted & system.clock_gettime.to(I64).ne(0)):
        system.clock_gettime.call(system.monotonic_clock.to(I32), timespec, returns=I32)
        time.value = timespec.load(I64) * 10**9 + (timespec + 8).load(I64)
    return time.value


def pause(f: Function, target: Target) -> None:
    if target.is_x86:
        f.external("llvm.x86.sse2.pause", None)
    elif target.is_arm:
        f.external("llvm.aarch64.isb", None, f.value(15, I32))


@contextmanager
def _default_float_mode(f: Function, target: Target) -> Iterator[None]:
    """Round to nearest and keep subnormals within the block, whatever mode the thread is in."""
    if target.is_x86:
        saved, default = f.stack(U32), f.stack(U32)
        default.store(f.value(0x1F80, U32))
        f.external("llvm.x86.sse.stmxcsr", None, saved)
        f.external("llvm.x86.sse.ldmxcsr", None, default)
        yield
        f.external("llvm.x86.sse.ldmxcsr", None, saved)
    elif target.is_arm:
        saved = f.external("llvm.aarch64.get.fpcr", U64)
        f.external("llvm.aarch64.set.fpcr", None, f.value(0, U64))
        yield
        f.external("llvm.aarch64.set.fpcr", None, saved)
    else:
        yield


def _leave_cpu(f: Function, system: System, cpu: Value) -> None:
    """Move this thread off `cpu`, leaving its affinity as it was.

    Linux may wake a thread on the waker's own CPU, and leave the two sharing it beside an idle one.
    """
    allowed, this_thread = f.stack(U8[_CPU_SET_BYTES]), f.value(0, I32)
    failed = system.sched_getaffinity.call(this_thread, _CPU_SET_BYTES, allowed, returns=I32)
    with f.when(failed.eq(0) & (cpu < 8 * _CPU_SET_BYTES)):
        byte = allowed + (cpu >> 3)
        original = byte.load(U8)
        for mask in (original & ~(1 << (cpu & 7)).to(U8), original):
            byte.store(mask)
            system.sched_setaffinity.call(this_thread, _CPU_SET_BYTES, allowed, returns=I32)


@routine
def drain(f: Function, target: Target) -> None:
    """Run tasks until none is left. Every thread of a launch calls this, in any order."""
    (address,) = f.parameters(PTR)
    run = _Run(address)
    job = JobHeader(run.job)
    thread = (address + _NEXT_THREAD).atomic("add", 1)
    with f.when(thread >= run.threads):  # an OpenMP team can be larger than the job wants
        f.exit()
    system = System(run.system)
    is_caller = system.thread_id.call().eq(run.caller)
    is_timed = is_caller & (run.threads > 1)
    began = now(f, system, is_timed)
    with f.when(~is_caller & (run.caller_cpu >= 0)):
        cpu = system.sched_getcpu.call(returns=I32).to(I64)
        with f.when(cpu.eq(run.caller_cpu), rare=True):
            _leave_cpu(f, system, run.caller_cpu)
    scratch = run.scratch + thread * job.scratch_size
    index, flags, threads = f.variable(0), f.variable(0), run.threads
    share = (job.tasks + threads * job.bundle - 1) // (threads * job.bundle)

    def claim() -> Value:
        index.value = (address + _NEXT_TASK).atomic("add", 1)
        return (index.value < share * threads) & ~job.is_cancelled()

    with _default_float_mode(f, target), f.repeat(claim):
        # Tasks that run together lie far apart, or their threads would queue for the same new page.
        first = (index.value % threads * share + index.value // threads) * job.bundle
        with f.loop(first, minimum(first + job.bundle, job.tasks)) as task:
            flags.value |= job.task.call(run.arguments, job.end, task, scratch)
        with f.when(run.deadline > 0), f.when(system.time.call(0) >= run.deadline, rare=True):
            unclaimed = (address + _NEXT_TASK).atomic("xchg", _PAUSED)
            flags.value |= select(unclaimed < share * threads, unclaimed << 1, 0)
    with f.when(is_timed):
        (address + _WORKED).store(now(f, system, is_timed) - began)
    (address + _FLAGS).atomic("or", flags.value)


@routine
def launch(f: Function, target: Target) -> None:
    """Run a job on up to `threads` threads, and return the OR of its tasks' results, 0 or 1.

    If it has paused, the higher bits of the result are the `start` to go on from.

    Helpers come from `fork_team`, which is GOMP_parallel, or from our workers if that is null.
    """
    address, job, arguments, scratch, threads, fork_team, start = f.parameters(
        PTR, PTR, PTR, PTR, I64, PTR, I64
    )
    system, run = System(address), f.stack(U8[3 * LINE])
    caller_cpu = run + _Run.offset_of("caller_cpu")
    caller = system.thread_id.call()
    for i, word in enumerate((address, job, arguments, scratch, threads, caller, f.value(-1, I64))):
        (run + 8 * i).store(word)
    (run + _NEXT_TASK).store(start)
    for word_at in (_NEXT_THREAD, _FLAGS, _Run.offset_of("deadline")):
        (run + word_at).store(f.value(0, I64))
    # In a team that is larger than the job, the caller may get no part. Its wait is no stall.
    (run + _WORKED).store(f.value(1 << 62, I64))
    with f.when(JobHeader(job).may_pause.ne(0) & system.time.to(I64).ne(0)):
        (run + _Run.offset_of("deadline")).store(system.time.call(0) + 1)
    busy, alone = system.mailboxes, f.variable(1)
    with f.when(threads > 1), f.when(busy.exchange_if(0, 1)):  # a second caller works alone
        began = now(f, system, threads > 1)
        alone.value = f.value(0, I64)
        with f.when(system.sched_getcpu.to(I64).ne(0)):
            caller_cpu.store(system.sched_getcpu.call(returns=I32).to(I64))
        with f.when(fork_team.to(I64).ne(0)):
            fork_team.call(system.drain, run, f.value(0, U32), f.value(0, U32))
        with f.when(fork_team.to(I64).eq(0)):
            _share(f, target, system, run, threads)
        # Waiting for less than its own share of the work is only a matter of uneven tasks.
        worked = (run + _WORKED).load(I64)
        waited = now(f, system, threads > 1) - began - worked
        with f.when((waited > SHORTEST_STALL) & (waited > worked), rare=True):
            (system.mailboxes + STALL).store(waited)
        busy.atomic("xchg", 0)
    with f.when(alone.value.ne(0)):
        system.drain.call(run)
    f.exit((run + _FLAGS).atomic_load())


def _share(f: Function, target: Target, system: System, run: Value, threads: Value) -> None:
    """Post the run to our workers, join in, and then wait for those that have started on it."""
    with f.loop(1, threads) as worker:
        mailbox = system.mailboxes + worker * LINE
        (mailbox + RUN).store(run)
        with f.when(mailbox.atomic("xchg", POSTED).eq(ASLEEP)):
            system.release_lock.call((mailbox + LOCK).load(PTR))
    system.drain.call(run)
    with f.loop(1, threads) as worker:
        mailbox = system.mailboxes + worker * LINE
        mailbox.exchange_if(POSTED, IDLE)
        polls = f.variable(0)
        with f.repeat(lambda: mailbox.atomic_load().eq(WORKING)):
            pause(f, target)
            polls.value += 1
            with f.when(polls.value > _POLLS // 8):  # it may be waiting for this very core
                system.sched_yield.call(returns=I32)


@routine
def serve(f: Function, target: Target) -> None:
    """A worker's whole life: poll the mailbox for a while, then sleep until it is filled."""
    address, mailbox = f.parameters(PTR, PTR)
    system, polls = System(address), f.variable(0)
    with f.repeat(lambda: polls.value >= 0):
        pause(f, target)
        polls.value = minimum(polls.value + 1, _POLLS)
        with f.when(mailbox.atomic_load().eq(POSTED)), f.when(mailbox.exchange_if(POSTED, WORKING)):
            system.drain.call((mailbox + RUN).load(PTR))
            mailbox.atomic("xchg", IDLE)
            polls.value = f.value(0, I64)
        with f.when(polls.value.eq(_POLLS)), f.when(mailbox.exchange_if(IDLE, ASLEEP)):
            system.acquire_lock.call((mailbox + LOCK).load(PTR), f.value(1, I32), returns=I32)
            polls.value = f.value(0, I64)
