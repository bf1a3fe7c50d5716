"""torch's shortcuts in precision are off, unless a variant declares them."""

import torch

from gradoracle.cases import Variant


def apply_declared_precision(variant: Variant) -> None:
    """Call before each case, since a library may have changed the settings in the last one."""
    tf32 = "tf32" in variant.formats.values()
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    # By torch's defaults, convolutions use TF32, and half-precision products add in half.
    torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


def precision_notes(variant: Variant) -> tuple[str, ...]:
    """Call after a case, for what would otherwise be an unexplained loss of accuracy."""
    try:
        lowered = torch.get_float32_matmul_precision() != "highest"
        lowered = lowered or torch.backends.cudnn.allow_tf32
    except RuntimeError:
        # These refuse to answer once a library has used the newer `fp32_precision` settings.
        lowered = True
    if lowered and "tf32" not in variant.formats.values():
        return ("the backend turned TF32 on by itself, and does not declare that format",)
    return ()
