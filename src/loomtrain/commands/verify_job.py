"""One rank's part in `verify`, and the report that the first rank prints."""

from loomtrain.diagnostics.comparison import FP32_TOLERANCE, GRADIENT_NORM, LOSS, Difference
from loomtrain.diagnostics.verify import BF16_FACTOR, Bf16Comparison, Fp32Comparison, verify
from loomtrain.engine.rank import RankRun
from loomtrain.errors import short_list
from loomtrain.launch.control import RankControl
from loomtrain.utils import console
from loomtrain.utils.storage import Folder

_FIGURES = (LOSS, GRADIENT_NORM)
_GRADIENTS_SHOWN = 10


def verify_on_rank(run: RankRun, control: RankControl, folder: str, steps: int) -> bool:
    """Return whether every comparison has passed. Only the first rank makes any."""
    # Under a launcher, each node has made a folder of its own.
    shared_folder = Folder(run.mesh.object_group.on_first_rank(lambda: folder))
    console.say(
        f"Comparing {run.mesh.layout} with one device, in fp32 with no dropout, over {steps} steps."
    )
    passed = True
    for comparison in verify(run, shared_folder, steps):
        if isinstance(comparison, Fp32Comparison):
            _report_fp32(comparison, has_experts=bool(run.spec.architecture.experts))
        else:
            _report_bf16(comparison)
        if not comparison.passed:
            passed = False
    return passed


def _report_fp32(comparison: Fp32Comparison, has_experts: bool) -> None:
    worst = _worst_of_each_value(comparison.differences)
    console.say(_table(worst, size_heading="largest value", error_heading="largest error"))

    unequal = comparison.unequal_initial_weights
    if unequal:
        console.say(f"Initial weights: {len(unequal)} differ, such as {unequal[0]}.")
    else:
        console.say("Initial weights: bit-identical.")
    if has_experts:
        console.say(
            f"Routes: {comparison.near_ties:,} near ties were routed as in the layout, "
            f"and {comparison.other_routes:,} other routes differ."
        )

    if comparison.passed:
        gradients = len(worst) - len(_FIGURES)
        console.say(
            f"Passed: the loss, its gradient's norm and all {gradients} gradients "
            "agree to rounding."
        )
    elif comparison.values_agree:
        console.say("FAILED: some tokens went to other experts, and rounding does not explain it.")
    else:
        console.say(
            f"FAILED: {_count_wrong(worst)} of {len(worst)} values are off by more than "
            f"{FP32_TOLERANCE:g} of their largest."
        )


def _report_bf16(comparison: Bf16Comparison) -> None:
    console.say(
        "\nComparing the same steps in bf16. Errors are against fp32, as root mean squares."
    )
    worst = _worst_of_each_value(comparison.differences)
    console.say(_table(worst, size_heading="value", error_heading="error"))
    console.say(
        f"One device's own error in bf16 is {comparison.typical_error:.1%} of a typical gradient."
    )
    too_far = f"over {BF16_FACTOR} times as far as on one device"
    if not comparison.one_device_is_sound:
        lost = comparison.lost_gradients
        where = f", most of all in {short_list(lost)}" if lost else ""
        console.say(
            f"FAILED in bf16: even one device is far from its own result in fp32{where}. "
            "Run `loomtrain doctor` to test its kernels, or train with precision=fp32."
        )
    elif comparison.passed:
        console.say(f"Passed in bf16: no value strays {too_far}.")
    else:
        console.say(
            f"FAILED in bf16: {_count_wrong(worst)} of {len(worst)} values stray {too_far}."
        )


def _worst_of_each_value(differences: list[Difference]) -> dict[str, Difference]:
    """Return each value's difference in the step where it was greatest, the worst value first."""
    ranked = sorted(differences, key=lambda difference: difference.share_of_allowed, reverse=True)
    worst: dict[str, Difference] = {}
    for difference in ranked:
        worst.setdefault(difference.what, difference)
    return worst


def _count_wrong(worst: dict[str, Difference]) -> int:
    return len([difference for difference in worst.values() if not difference.is_allowed])


def _table(worst: dict[str, Difference], size_heading: str, error_heading: str) -> str:
    """Tabulate the step's two figures, and then the gradients that differ most."""
    gradients = [name for name in worst if name not in _FIGURES]
    rows = [["worst differences", "step", size_heading, error_heading, "allowed", ""]]
    for name in (*_FIGURES, *gradients[:_GRADIENTS_SHOWN]):
        difference = worst[name]
        rows.append(
            [
                name,
                str(difference.step),
                f"{difference.size:.3e}",
                f"{difference.error:.3e}",
                f"{difference.allowed:.3e}",
                "ok" if difference.is_allowed else "DIFFERS",
            ]
        )
    return console.table(rows)
