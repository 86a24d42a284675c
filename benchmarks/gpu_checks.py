"""One process's share of the GPU report's checks: `python -m benchmarks.gpu_checks WHAT I N`.

Each verdict is a line of JSON, printed at once, so that a crash or a time limit loses no others.
"""

import json
import sys

import fewbits as fb
from fewbits.cli.check import verdicts
from fewbits.cli.machine import gpu_sites
from fewbits.cli.samples import place, samples
from fewbits.ops import probes


def _trials(site, share):
    for kind in list(probes.PROBES)[share]:
        with fb.use("reference"):
            probe = probes.PROBES[kind]()
        kernel = kind.partition(",")[0]
        arguments = [place(x, site.library, site.device) for x in probe.arguments]
        with fb.use(kernel):
            if not fb.explain(probe.function, *arguments).kernel:
                continue
        try:
            problem = probes.mismatch(kind, site.library, site.device)
        except Exception as error:  # a compiler's or a driver's, whose whole text is wanted
            problem = f"{type(error).__name__}: {error}"
        yield kernel, f"the trial of {kind}", problem


def _samples(site, share):
    for sample in samples()[share]:
        for kernel, problem in verdicts(sample, site.library, site.device):
            yield kernel, f"{sample.operation}, {sample.label}", problem


def main(what, index, count):
    if not (sites := gpu_sites()):
        sys.exit("Neither torch nor CuPy sees a GPU.")
    checks = {"trials": _trials, "samples": _samples}[what]
    distinct = {}  # of several GPUs that are alike, one is enough
    for site in sites:
        distinct.setdefault((site.library, site.gpu), site)
    for site in distinct.values():
        where = [site.library, site.device, site.gpu.name, site.gpu.product]
        for verdict in checks(site, slice(int(index), None, int(count))):
            print("verdict", json.dumps([*where, *verdict]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
