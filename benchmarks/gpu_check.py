"""`make gpu-check`: the CUDA tests and the GPU benchmarks, with a verdict."""

import subprocess
import sys

from loky import cpu_count

from benchmarks import devices, mario
from grouplearn.sweep import hardware

# Chosen for an H100 with 16 cores.
MIN_MARIO_RATES = {"one run": 1000, "one run per core": 8000}  # steps per second
MIN_SAC_SPEEDUP = 4.0
MAX_AUTO_SLOWDOWN = 1.3


def main() -> int:
    """Run the checks, print one line for each, and return the exit status."""
    if not hardware.list_gpus():
        print("FAIL: torch sees no GPU, so nothing was checked.")
        return 1
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"-n{min(8, cpu_count())}"], check=False)
    timings, rates = devices.compare_devices(), mario.main("cuda")
    sac_speedup = timings[devices.LARGE_SAC]["cpu"] / timings[devices.LARGE_SAC]["cuda"]
    auto_slowdown = max(timing["auto"] / min(timing.values()) for timing in timings.values())
    checks = {
        "CUDA tests": tests.returncode == 0,
        f"SAC at width 256: {sac_speedup:.1f}× one core, minimum {MIN_SAC_SPEEDUP}": sac_speedup >= MIN_SAC_SPEEDUP,
        f"device=auto: {auto_slowdown:.2f}× the faster device at worst, maximum {MAX_AUTO_SLOWDOWN}": auto_slowdown
        <= MAX_AUTO_SLOWDOWN,
    }
    for name, minimum in MIN_MARIO_RATES.items():
        checks[f"Mario and Luigi, {name}: {rates[name]:,.0f} steps/s, minimum {minimum:,}"] = rates[name] >= minimum
    print("", *(f"{'ok  ' if passed else 'MISS'} {name}" for name, passed in checks.items()), sep="\n")
    all_passed = all(checks.values())
    print("PASS" if all_passed else "FAIL")
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
