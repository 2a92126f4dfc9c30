"""bayesops on a GPU, beside PyTorch and JAX on that card: `python -m benchmarks.gpu DEVICE`.

An op's time is for the value and the gradients, from parameters on the host to results on the
host, as a sampler needs them. Parameters change between calls, and data stay on the card.
"""

import argparse
import sys

import jax

from bayesops._gpu.device import DeviceError
from bayesops._gpu.registry import get_runtime
from bayesops.ops.framework.device import resolve_device
from benchmarks.gpu import deconvolution, fuse, mixture, ops
from benchmarks.gpu.contenders import PEERS, Setting
from benchmarks.harness import print_table

PARTS = {"mixture": mixture, "fuse": fuse, "deconvolution": deconvolution, "ops": ops}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time bayesops on a GPU.")
    parser.add_argument("device", help="cuda[:n] or opencl[:n]")
    parser.add_argument("--only", choices=PARTS, help="one part of the tables")
    parser.add_argument(
        "--dtype", choices=["float32", "float64"], default="float64", help="of mixture and ops"
    )
    parser.add_argument("--model", choices=fuse.MODELS, help="one of the fused models")
    parser.add_argument("--small", action="store_true", help="tiny problems, to try the script")
    parser.add_argument("--peers-on-cpu", action="store_true", help="for a device that is a CPU")
    parser.add_argument("--wait", action="store_true", help="time once the standard input ends")
    options = parser.parse_args()
    try:
        device = resolve_device(options.device)
    except (DeviceError, ValueError) as error:
        parser.error(str(error))
    if device == "cpu":
        parser.error("name a GPU; the other benchmarks time the CPU")
    setting = Setting(device, options.dtype, options.small, options.peers_on_cpu, options.model)
    jax.config.update("jax_default_matmul_precision", "highest")
    print(get_runtime(device).device.description)
    for missing in sorted(set(PEERS) - set(setting.peers())):
        print(f"{missing} is not run: no build of it for {device} is installed.")

    for name in [options.only] if options.only else PARTS:
        tables = PARTS[name].prepare(setting)
        if options.wait:
            print("Prepared, and waiting for the machine to be quiet.", flush=True)
            sys.stdin.read()
        for table in tables:
            print_table(*table)


if __name__ == "__main__":
    main()
