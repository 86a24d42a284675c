"""A launch on the CPU's thread pool."""

from __future__ import annotations

from dataclasses import dataclass

from fewbits.backends.cpu.jit.compiler import Routine
from fewbits.backends.cpu.jit.pool import Job
from fewbits.plan.blocks import Block, packer
from fewbits.plan.launches import Launch, Start


@dataclass(frozen=True)
class CpuLaunch(Launch):
    """Each task is a call of `routine(arguments, parameters, task's index, scratch)`."""

    routine: Routine
    parameters: Block  # what is the same in every call, so it has no holes
    nanoseconds: float  # a rough cost of all the tasks on one core, to choose a number of threads
    scratch_size: int = 0  # bytes for each thread
    may_pause: bool = True  # whether Ctrl-C may stop it halfway
    compile_too: tuple[Routine, ...] = ()  # now, so that a call of another size need not wait

    def load(self) -> Start:
        for routine in self.compile_too:
            _ = routine.address
        pack, parameters = packer(self.arguments), packer(self.parameters)({})
        costs = self.nanoseconds, self.scratch_size, self.may_pause
        run = Job(self.routine.address, parameters, self.tasks, *costs).run
        return lambda slots: run(pack(slots))


def launch(
    routine: Routine,
    tasks: int,
    arguments: Block,
    parameters: Block,
    nanoseconds: float,
    scratch_size: int = 0,
) -> CpuLaunch:
    return CpuLaunch(routine.name, tasks, arguments, routine, parameters, nanoseconds, scratch_size)
